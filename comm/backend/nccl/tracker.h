// Follows what has been enqueued until it ends, or ends it. It runs under the engine's lock, and so
// never waits for another thread.
#pragma once

#include "comm/backend/nccl/enqueuer.h"
#include "comm/core/health.h"

namespace fusecomm::nccl {

class Tracker {
 public:
  Tracker(Session& session, Health& health) : session_(session), health_(health) {}

  // On the caller's thread, before an operation is enqueued.
  void Expect(const std::shared_ptr<Operation>& operation);

  Task Follow(const Operation& operation);
  Operation* RunningReplay();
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
  struct Captured {
    std::shared_ptr<Operation> operation;
    uint32_t passes = 0;  // At the last look.
  };

  absl::StatusOr<bool> HasLeftTheStream(const Operation& operation) const;
  absl::StatusOr<bool> HasPassed(const Operation& operation) const;
  bool HasSucceeded(const Operation& operation);

  Session& session_;
  Health& health_;
  std::atomic<size_t> unfinished_ = 0;  // A captured operation never finishes.
  Mutex captured_mutex_;
  std::vector<Captured> captured_ ABSL_GUARDED_BY(captured_mutex_);
  std::optional<Time> following_since_;
  absl::Status error_;
  Time error_since_;
  std::shared_ptr<void> suspicion_;  // Keeps the failure flag up in that time.
};

}  // namespace fusecomm::nccl
