#include "comm/backend/nccl/tracker.h"

#include <algorithm>

namespace fusecomm::nccl {

void Tracker::Expect(const std::shared_ptr<Operation>& operation) {
  ++unfinished_;
  if (!operation->captured) return;
  const MutexLock lock(captured_mutex_);
  captured_.push_back({operation});
}

Operation* Tracker::RunningReplay() {
  const MutexLock lock(captured_mutex_);
  for (auto& [operation, passes] : captured_) {
    const cuda::Guard& guard = GuardOf(*operation);
    if (!guard.is_replaying()) continue;
    if (std::exchange(passes, guard.passes()) != passes) operation->outlasts_peer_since.reset();
    return operation.get();
  }
  return nullptr;
}

// Only the event tells of a fault on the GPU.
absl::StatusOr<bool> Tracker::HasLeftTheStream(const Operation& operation) const {
  if (GuardOf(operation).passes() > 0 || operation.end == nullptr) return true;
  return session_.gpu().guards().HasPassed(*operation.end);
}

absl::StatusOr<bool> Tracker::HasPassed(const Operation& operation) const {
  if (operation.enqueueing) return false;
  FUSECOMM_RETURN_IF_ERROR(operation.enqueued);
  const auto here = [this](const absl::Status& failure) {
    return WithContext(absl::StrCat("rank ", session_.rank()), failure);
  };
  const absl::StatusOr<bool> passed = HasLeftTheStream(operation);
  if (!passed.ok()) return here(passed.status());
  // Second, since a kernel that NCCL has given up on ends too.
  const absl::StatusOr<bool> idle = session_.IsIdle();
  if (!idle.ok()) return here(idle.status());
  return *passed && *idle && (operation.comparison == nullptr || operation.comparison->finished());
}

// NCCL may notice a death first, and its message would then name only the rank that noticed.
bool Tracker::HasSucceeded(const Operation& operation) {
  constexpr std::chrono::seconds kTimeToFindTheCause(1);
  if (error_.ok()) {
    const absl::StatusOr<bool> passed = HasPassed(operation);
    if (passed.ok()) return *passed && health_.ok();
    error_ = passed.status();
    error_since_ = Now();
    session_.Refuse();
    suspicion_ = session_.gpu().failure_flag().Raise(error_);
    session_.failed().Store(1);
  }
  if (Now() > error_since_ + kTimeToFindTheCause) health_.Fail(error_);
  return false;
}

Task Tracker::Follow(const Operation& operation) {
  following_since_ = Now();
  co_await Until([&] { return HasSucceeded(operation); });
  following_since_.reset();
  GuardOf(operation).Finish();
  --unfinished_;
}

// A caller counts its operation and then looks whether the session refuses, so one of us sees the
// other.
void Tracker::NoteFailure(const absl::Status& failure) {
  session_.Refuse();
  if (unfinished_ > 0) session_.RaiseFailureFlag(failure);
  suspicion_.reset();
  session_.failed().Store(1);
}

// Our kernels may be queued behind another's that still waits, so this does not wait for ever.
Task Tracker::Abort(const OperationList& pending) {
  constexpr std::chrono::seconds kLongestDrain(5);
  session_.Abort();
  const Time deadline = Now() + kLongestDrain;
  for (const Operation* next = pending.front(); next != nullptr; next = next->next) {
    GuardOf(*next).Finish();
    co_await Until([&] {
      return Now() > deadline || (!next->enqueueing && HasLeftTheStream(*next).value_or(true));
    });
  }
}

// A GPU wakes nobody. Sleeps grow with the wait, so they add at most an eighth to it.
Time Tracker::NextPoll() const {
  if (!following_since_) return Time::max();
  const Time now = Now();
  return now + std::clamp<Duration>((now - *following_since_) / 8, std::chrono::microseconds(50),
                                    std::chrono::milliseconds(10));
}

}  // namespace fusecomm::nccl
