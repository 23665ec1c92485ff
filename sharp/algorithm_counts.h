// What NCCL has told the profiler plug-in about one communicator.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <string_view>

namespace fusecomm::sharp {

// Those that a switch can do, with NCCL's names for them.
enum class Function : uint8_t { kAllReduce, kReduceScatter, kAllGather };
inline constexpr auto kFunctionNames =
    std::to_array<std::string_view>({"AllReduce", "ReduceScatter", "AllGather"});

struct AlgorithmCounts {
  // Between nodes NVLS goes through the InfiniBand switch too, and NVLS_TREE does not.
  bool UsesSwitch(std::string_view algorithm) const {
    return algorithm.starts_with("COLLNET") || (algorithm == "NVLS" && nodes > 1);
  }

  std::atomic<int> nodes;  // 0 until NCCL has introduced the communicator.
  // Of its all-reduces, reduce-scatters and all-gathers: those reduced in an InfiniBand switch,
  // those that were not, and those of either kind that used NVLink SHARP.
  std::atomic<uint64_t> in_switch;
  std::atomic<uint64_t> elsewhere;
  std::atomic<uint64_t> nvls;
  // The last algorithm of each function, by the bit width of its count. NCCL's names are constants.
  std::array<std::array<std::atomic<const char*>, 65>, kFunctionNames.size()> latest;
};

// The plug-in exports this: it counts in `counts` for the communicator whose name is at `name`.
// A null `name` ends that.
using WatchFunction = void(const char* name, AlgorithmCounts* counts);
inline constexpr const char* kWatchSymbol = "fusecomm_profiler_watch";

}  // namespace fusecomm::sharp
