// The vector units that the kernels are compiled for.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace fusecomm::kernels {

struct Target {
  int64_t highway_bit;
  std::string_view name;
};

// Those that this processor has. The first is the best, and the one in use.
std::vector<Target> AvailableTargets();

}  // namespace fusecomm::kernels
