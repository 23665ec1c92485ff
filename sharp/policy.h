// Which groups ask for SHARP.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "comm/os/status.h"
#include "sharp/algorithm_counts.h"

namespace fusecomm::sharp {

enum class Mode : uint8_t { kOff, kAuto, kRequire };
inline constexpr auto kModeNames = std::to_array<std::string_view>({"off", "auto", "require"});
constexpr std::string_view Name(Mode mode) { return kModeNames[static_cast<size_t>(mode)]; }

// What a group needs the switch for.
enum class Use : uint8_t { kAllReduce, kShards /* Reduce-scatter and all-gather. */ };

constexpr bool Needs(Use use, Function function) {
  return (use == Use::kAllReduce) == (function == Function::kAllReduce);
}
inline constexpr std::array kFunctions = {Function::kAllReduce, Function::kReduceScatter,
                                          Function::kAllGather};

// A switch has room for few groups, so only those that reduce gradients get what the job asks for.
constexpr Mode ModeOfGroup(Mode requested, bool reduces_gradients, int ranks) {
  return reduces_gradients && ranks > 1 ? requested : Mode::kOff;
}

inline constexpr std::string_view kNotReproducible =
    "reproducible mode excludes SHARP, since the switch sums in an order of its own";

inline absl::Status CheckCompatible(Mode mode, bool reproducible) {
  if (!reproducible || mode != Mode::kRequire) return absl::OkStatus();
  return Invalid(kNotReproducible, "; ask for one of them");
}

}  // namespace fusecomm::sharp
