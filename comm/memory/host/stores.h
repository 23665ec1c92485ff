// The ways in which a kernel can write a long buffer. All give the same bytes.
#pragma once

#include <array>
#include <cstdint>

namespace fusecomm::kernels {

enum class Stores : uint8_t {
  kPlain,
  // Each line is asked for ahead, for writing. A core that would first share a line and then own it
  // asks only once.
  kPrefetched,
  // They go around the cache, which saves fetching the old contents, and leaves the new in memory.
  kStreamed,
};
inline constexpr std::array kAllStores = {Stores::kPlain, Stores::kPrefetched, Stores::kStreamed};

}  // namespace fusecomm::kernels
