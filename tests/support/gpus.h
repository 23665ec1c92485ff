// Worlds whose buffers are on GPUs: the doubles, or real ones if TEST_REAL_GPU is set.
#pragma once

#include <vector>

#include "tests/support/ranks.h"

namespace fusecomm::test {

inline constexpr const char* kDoubles = "tests/doubles/libgpu_doubles.so";

// Both skip the test where that cannot be.
World OnGpus(World world);
World OnDoubles(World world);

// Every host back end, and GPUs where there are any, in their reproducible mode.
std::vector<World> EveryPlace(int ranks);

// How often this process has called a function of the doubles.
long CallsOfDouble(const char* function);

}  // namespace fusecomm::test
