// Whether a group that asked for SHARP has it, and if not, why.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "sharp/algorithm_counts.h"

namespace fusecomm::sharp {

enum class Mode : uint8_t { kOff, kAuto, kRequire };
inline constexpr auto kModeNames = std::to_array<std::string_view>({"off", "auto", "require"});

// The numbers are those of the C ABI.
enum class State : uint8_t { kInactive, kActive, kUnknown };
inline constexpr auto kStateNames = std::to_array<std::string_view>({"no", "yes", "unknown"});

struct Verdict {
  State state = State::kInactive;
  std::string reason;  // Empty if it is active.
};

struct GroupInfo {
  int nccl_version = 0;
  int ranks = 0;
  int nodes = 0;
  int most_on_a_node = 0;
};

// What on this machine would keep SHARP from a group like this, if anything is known to.
std::optional<std::string> FindObstacle(const GroupInfo& group);

// From what NCCL reported while the probe ran.
Verdict VerdictFrom(const AlgorithmCounts& counts, GroupInfo group);

}  // namespace fusecomm::sharp
