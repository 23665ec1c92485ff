// A limit on waiting that stands still while this process is suspended, as by a scheduler. Its
// peers are then usually suspended too, and are not late.
#pragma once

#include "comm/os/descriptor.h"

namespace fusecomm {

class Deadline {
 public:
  explicit Deadline(Duration timeout) : at_(Now() + timeout) {}

  Time at() const { return at_; }
  bool passed() const { return Now() >= at_; }
  Duration left() const { return std::max(at_ - Now(), Duration::zero()); }
  void Shorten(Duration left) { at_ = std::min(at_, Now() + left); }

  // Waits for any of `watched`, but may return false long before the deadline.
  bool Poll(std::span<pollfd> watched, Duration longest = kLongestWait) {
    const Time until = Now() + std::min({longest, kLongestWait, left()});
    const bool is_ready = PollUntil(watched, until);
    if (const Duration overslept = Now() - until; overslept > kLongestWait) at_ += overslept;
    return is_ready;
  }
  void Sleep(Duration pause) { Poll({}, pause); }

 private:
  static constexpr Duration kLongestWait = std::chrono::milliseconds(200);

  Time at_;
};

}  // namespace fusecomm
