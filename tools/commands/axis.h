// What the commands' charts have in common.
#pragma once

#include <algorithm>
#include <cmath>

namespace fusecomm::tools {

// 1, 2 or 5 times a power of ten, that cuts `length` into about `count` pieces.
inline double TickOf(double length, int count) {
  const double rough = std::max(length, 1e-9) / count;
  const double power = std::pow(10, std::floor(std::log10(rough)));
  return power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1);
}

}  // namespace fusecomm::tools
