#include "comm/backend/nccl/tracker.h"

#include <algorithm>

namespace fusecomm::nccl {

absl::StatusOr<bool> Tracker::HasPassed(const Operation& operation) const {
  FUSECOMM_ASSIGN_OR_RETURN(const bool passed,
                            operation.end != nullptr ? operation.end->HasPassed() : true);
  // Second, since a kernel that NCCL has given up on ends too.
  const cuda::Gpu::Scope scope(session_.gpu());
  if (session_.comm() != nullptr) FUSECOMM_RETURN_IF_ERROR(session_.IsIdle().status());
  return passed;
}

Task Tracker::Follow(const Operation& operation) {
  following_since_ = Now();
  co_await Until([&] {
    const absl::StatusOr<bool> passed = HasPassed(operation);
    if (!passed.ok())
      health_.Fail(WithContext(absl::StrCat("rank ", session_.rank()), passed.status()));
    return health_.ok() && *passed;
  });
  following_since_.reset();
}

Task Tracker::Abort(const OperationList& pending) {
  constexpr std::chrono::seconds kLongestDrain(5);
  co_await Until([this] { return session_.TryAbort(); });
  const Time deadline = Now() + kLongestDrain;
  for (const Operation* next = pending.front(); next != nullptr; next = next->next) {
    co_await Until(
        [&] { return !next->enqueueing && (HasPassed(*next).value_or(true) || Now() > deadline); });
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
