// One NCCL communicator and its stream. Whatever may wait for the whole GPU, or for a peer that
// never comes, happens on a thread of its own, which keeps the session alive.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "comm/backend/nccl/api.h"
#include "comm/memory/cuda/gpu.h"
#include "sharp/verdict.h"

namespace fusecomm::nccl {

class Session : public std::enable_shared_from_this<Session> {
 public:
  // `meanwhile` runs again and again while a non-blocking NCCL is busy, and ends the wait by
  // failing.
  Session(const Api& api, cuda::Gpu& gpu, int rank, int size,
          std::function<absl::Status()> meanwhile)
      : api_(api), gpu_(gpu), rank_(rank), size_(size), meanwhile_(std::move(meanwhile)) {}

  const Api& api() const { return api_; }
  cuda::Gpu& gpu() const { return gpu_; }
  int rank() const { return rank_; }
  int size() const { return size_; }
  Comm comm() const { return comm_; }
  cuda::Stream stream() const { return stream_; }
  sharp::Evidence& evidence() { return evidence_; }
  // From when it is set, guards fill their outputs with NaN. So no operation may succeed after
  // that.
  const cuda::MappedWord& failed() const { return failed_; }

  // Starts joining; IsIdle() tells when that is done. A non-blocking communicator starts a thread
  // for every call, but lets the caller see to the deadline.
  absl::Status Join(const UniqueId& id, bool collnet, bool blocking);
  // False while NCCL or another thread is at work. Fails once anything has. Never waits.
  absl::StatusOr<bool> IsIdle();

  // Makes `calls`, which return NCCL's results to `note`, as one group. Returns once the group is
  // on the stream. Needs the GPU to be current.
  using Note = absl::FunctionRef<void(int result)>;
  absl::Status Group(absl::FunctionRef<void(Note note)> calls) { return Group(calls, meanwhile_); }
  absl::Status Group(absl::FunctionRef<void(Note note)> calls,
                     absl::FunctionRef<absl::Status()> meanwhile);

  // The handle for Deregister().
  absl::StatusOr<void*> Register(void* data, size_t bytes);
  void Deregister(void* handle);

  // Until the session has gone. Needs the engine's lock.
  void RaiseFailureFlag(const absl::Status& failure) {
    if (raised_ == nullptr) raised_ = gpu_.failure_flag().Raise(failure);
  }
  void LowerFailureFlag() { raised_.reset(); }
  // Later calls fail.
  void Refuse() { refusing_ = true; }
  bool refusing() const { return refusing_; }
  static absl::Status Refusal();
  // Ends the kernels that wait for peers, soon. Never waits.
  void Abort();
  // Lets pending work finish, and then gives everything back. Call it last.
  void Close();
  // Instead, where NCCL would crash in giving it back.
  void Abandon();

 private:
  absl::Status AwaitIdle(absl::FunctionRef<absl::Status()> meanwhile);
  absl::StatusOr<bool> Poll() const;

  const Api& api_;
  cuda::Gpu& gpu_;
  const int rank_;
  const int size_;
  const std::function<absl::Status()> meanwhile_;
  sharp::Evidence evidence_;
  cuda::Stream stream_ = nullptr;
  cuda::MappedWord failed_;
  std::shared_ptr<void> raised_;
  std::atomic<bool> joining_ = false;
  std::atomic<bool> blocking_ = false;
  std::atomic<bool> refusing_ = false;
  std::atomic<bool> aborting_ = false;

  // Held only around calls that take the communicator, which is for one thread at a time.
  std::recursive_mutex mutex_;
  std::atomic<Comm> comm_ = nullptr;
  absl::Status joined_;
};

}  // namespace fusecomm::nccl
