// Monotonic time, for deadlines.
#pragma once

#include <algorithm>
#include <chrono>

namespace fusecomm {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

inline Time Now() { return Clock::now(); }

inline double ToSeconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

// Saturates at about 30 years, so that adding the result to Now() cannot overflow.
inline Duration FromSeconds(double seconds) {
  return std::chrono::duration_cast<Duration>(
      std::chrono::duration<double>(std::min(seconds, 1e9)));
}

}  // namespace fusecomm
