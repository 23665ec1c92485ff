// The exact average of integers, rounded toward zero, with no sum that could overflow.
#pragma once

#include <cstdint>

namespace fusecomm {

// The sum so far is `quotients` x count + `remainders`. Partial ones add field by field.
struct IntegerAverage {
  constexpr void Add(int64_t value, int count) {
    quotients += value / count;
    remainders += value % count;
  }

  constexpr int64_t Result(int count) const {
    const int64_t whole = quotients + remainders / count;
    const int64_t rest = remainders % count;
    if (whole > 0 && rest < 0) return whole - 1;
    return whole < 0 && rest > 0 ? whole + 1 : whole;
  }

  int64_t quotients = 0;
  int64_t remainders = 0;
};

}  // namespace fusecomm
