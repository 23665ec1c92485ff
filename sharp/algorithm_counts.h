// What NCCL has told the profiler plug-in about one communicator.
#pragma once

#include <atomic>
#include <cstdint>

namespace fusecomm::sharp {

struct AlgorithmCounts {
  std::atomic<int> nodes;  // 0 until NCCL has introduced the communicator.
  // Of its all-reduces, reduce-scatters and all-gathers: those reduced in an InfiniBand switch,
  // those that were not, and those of either kind that used NVLink SHARP.
  std::atomic<uint64_t> in_switch;
  std::atomic<uint64_t> elsewhere;
  std::atomic<uint64_t> nvls;
};

// The plug-in exports this: it counts in `counts` for the communicator whose name is at `name`.
// A null `name` ends that.
using WatchFunction = void(const char* name, AlgorithmCounts* counts);
inline constexpr const char* kWatchSymbol = "fusecomm_profiler_watch";

}  // namespace fusecomm::sharp
