// Puts operations on the session's stream, in order with the caller's. It runs on the caller's
// thread.
#pragma once

#include "comm/backend/nccl/collectives.h"
#include "comm/backend/operation.h"

namespace fusecomm::nccl {

inline cuda::Guard& GuardOf(const Operation& operation) {
  return static_cast<cuda::Guard&>(*operation.gate);
}

class Enqueuer {
 public:
  Enqueuer(Session& session, bool reproducible)
      : session_(session), collectives_(session, reproducible) {}

  // What NCCL cannot do, though the host back ends can.
  static absl::Status Check(const Operation& operation);

  // Sets the operation's `end`. Even after a failure, its guard goes on the stream.
  absl::Status Enqueue(Operation& operation);

 private:
  absl::Status EnqueueWork(const Operation& operation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status EnqueueGuard(const Operation& operation, bool has_failed)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Session& session_;
  RecursiveMutex mutex_;  // A callback may run inside a call, and make another.
  Collectives collectives_ ABSL_GUARDED_BY(mutex_);
  std::vector<cuda::Bytes> outputs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fusecomm::nccl
