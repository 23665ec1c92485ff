// Fuses small all-reduces as they come, for callers that have no tensor list up front.
#pragma once

#include <memory>

#include "comm/os/mutex.h"
#include "fusion/bucket_memory.h"

namespace fusecomm {

// Consecutive all-reduces of one dtype, op and scale share a bucket. It starts when the next one
// does not fit or match, on Flush(), or when one of its requests is tested or waited on. Its label
// is a hash of its members, so ranks that cut their buckets differently get a mismatch.
class FusionQueue : public std::enable_shared_from_this<FusionQueue> {
 public:
  // Collective.
  static absl::StatusOr<std::shared_ptr<FusionQueue>> Create(std::shared_ptr<Communicator> comm,
                                                             size_t bucket_bytes,
                                                             BufferLocation location);

  absl::StatusOr<RequestPtr> Submit(const Call& all_reduce);
  absl::Status Flush();
  // Flushes, and waits for what is still pending.
  absl::Status Drain();

  const Communicator& comm() const { return *comm_; }

 private:
  class Batch;

  FusionQueue(std::shared_ptr<Communicator> comm, size_t bucket_bytes, BufferLocation location,
              BucketMemory staging)
      : comm_(std::move(comm)),
        bucket_bytes_(bucket_bytes),
        location_(location),
        staging_(std::move(staging)) {}

  void FlushIfOpen(const Batch* batch);

  const std::shared_ptr<Communicator> comm_;
  const size_t bucket_bytes_;
  const BufferLocation location_;
  const BucketMemory staging_;

  // Recursive, because starting a bucket may run callbacks that submit or wait.
  RecursiveMutex mutex_;
  std::shared_ptr<Batch> open_ ABSL_GUARDED_BY(mutex_);
  RequestPtr latest_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fusecomm
