// Puts operations on the session's stream, in order with the caller's. It runs on the caller's
// thread.
#pragma once

#include "comm/backend/nccl/collectives.h"
#include "comm/backend/operation.h"

namespace fusecomm::nccl {

class Enqueuer {
 public:
  Enqueuer(Session& session, bool reproducible)
      : session_(session), collectives_(session, reproducible) {}

  // What NCCL cannot do, though the host back ends can.
  static absl::Status Check(const Operation& operation);
  absl::Status CheckStream(void* stream) const;

  // Sets the operation's `end`.
  absl::Status Enqueue(Operation& operation);

 private:
  absl::Status EnqueueWork(const Operation& operation);

  Session& session_;
  Collectives collectives_;
};

}  // namespace fusecomm::nccl
