// Follows what has been enqueued until it ends, or ends it. It runs under the engine's lock, and so
// never waits for another thread.
#pragma once

#include "comm/backend/nccl/session.h"
#include "comm/backend/operation.h"
#include "comm/core/health.h"

namespace fusecomm::nccl {

class Tracker {
 public:
  Tracker(Session& session, Health& health) : session_(session), health_(health) {}

  Task Follow(const Operation& operation);
  // Ends the kernels that wait for peers, and waits until `pending` have left the stream.
  Task Abort(const OperationList& pending);
  Time NextPoll() const;

 private:
  absl::StatusOr<bool> HasPassed(const Operation& operation) const;

  Session& session_;
  Health& health_;
  std::optional<Time> following_since_;
};

}  // namespace fusecomm::nccl
