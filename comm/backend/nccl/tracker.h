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

  // On the caller's thread, before an operation is enqueued.
  void Expect() { ++unfinished_; }

  Task Follow(const Operation& operation);
  // Whether NCCL has reported an error, which is held back while the watchdog looks for its cause.
  bool has_error() const { return !error_.ok(); }
  void NoteFailure(const absl::Status& failure);
  // Ends the kernels that wait for peers, and waits until `pending` have left the stream.
  Task Abort(const OperationList& pending);
  Time NextPoll() const;
  void LowerFailureFlag() {
    suspicion_.reset();
    session_.LowerFailureFlag();
  }

 private:
  absl::StatusOr<bool> HasPassed(const Operation& operation) const;
  bool HasSucceeded(const Operation& operation);

  Session& session_;
  Health& health_;
  std::atomic<size_t> unfinished_ = 0;
  std::optional<Time> following_since_;
  absl::Status error_;
  Time error_since_;
  std::shared_ptr<void> suspicion_;  // Keeps the failure flag up in that time.
};

}  // namespace fusecomm::nccl
