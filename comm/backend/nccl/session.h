// One non-blocking NCCL communicator and its stream.
#pragma once

#include <functional>
#include <memory>

#include "absl/functional/function_ref.h"
#include "comm/backend/nccl/api.h"
#include "comm/memory/cuda/gpu.h"
#include "sharp/verdict.h"

namespace fusecomm::nccl {

class Session {
 public:
  // Takes the session for this thread, and makes its GPU current. Most methods need one.
  struct Entry {
    explicit Entry(Session& session) : lock(session.mutex_), scope(session.gpu_) {}

    std::scoped_lock<std::recursive_mutex> lock;
    cuda::Gpu::Scope scope;
  };

  // `meanwhile` runs again and again while NCCL is busy, and ends the wait by failing.
  Session(const Api& api, cuda::Gpu& gpu, int rank, int size,
          std::function<absl::Status()> meanwhile)
      : api_(api), gpu_(gpu), rank_(rank), size_(size), meanwhile_(std::move(meanwhile)) {}
  Session(const Session&) = delete;
  // Takes its own Entry.
  ~Session();

  const Api& api() const { return api_; }
  cuda::Gpu& gpu() const { return gpu_; }
  int rank() const { return rank_; }
  int size() const { return size_; }
  Comm comm() const { return comm_; }
  cuda::Stream stream() const { return stream_; }
  sharp::Evidence& evidence() { return evidence_; }

  // Starts joining; IsIdle() tells when that is done.
  absl::Status Join(const UniqueId& id, bool collnet);
  // False while NCCL works on the last call. Fails once anything has, on any of its threads.
  // Needs no Entry, but must not run beside TryAbort.
  absl::StatusOr<bool> IsIdle() const;

  // Makes `calls`, which return NCCL's results to `note`, as one group. Returns once the group is
  // on the stream.
  using Note = absl::FunctionRef<void(int result)>;
  absl::Status Group(absl::FunctionRef<void(Note note)> calls);

  // Ends the kernels that wait for peers, unless another thread has an Entry.
  bool TryAbort();

 private:
  absl::Status AwaitIdle(absl::FunctionRef<absl::Status()> meanwhile) const;

  const Api& api_;
  cuda::Gpu& gpu_;
  const int rank_;
  const int size_;
  const std::function<absl::Status()> meanwhile_;
  std::recursive_mutex mutex_;
  sharp::Evidence evidence_;
  Comm comm_ = nullptr;
  cuda::Stream stream_ = nullptr;
};

}  // namespace fusecomm::nccl
