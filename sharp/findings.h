// What one rank makes of the probes: where NCCL used the switch, and why it did not elsewhere.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "sharp/prerequisites.h"
#include "sharp/verdict.h"

namespace fusecomm::sharp {

// Every power of two between these is probed. The second is a default bucket.
inline constexpr size_t kSmallestProbeBytes = size_t{1} << 10;
inline constexpr size_t kLargestProbeBytes = size_t{32} << 20;

struct Probe {
  Function function;
  size_t bytes;  // Of the whole buffer.
  size_t count;  // As NCCL takes it: of floats, or for an all-gather of bytes.
};

std::vector<Probe> ProbesOf(Function function, int ranks);

struct Findings {
  // From the vaguest to the most telling.
  enum class Cause : uint8_t { kNone, kNoEvidence, kPreference, kRefusal, kObstacle };

  static Findings Of(std::span<const Probe> probes, const AlgorithmCounts& counts, GroupInfo group,
                     Use use);
  static Findings Decode(std::string_view bytes);
  std::string Encode() const;

  // The sizes at which all that `use` needs was in the switch, as bits.
  uint64_t SizesFor(Use use) const;

  std::array<State, kFunctions.size()> states{};
  std::array<uint64_t, kFunctions.size()> sizes{};
  Cause cause = Cause::kNone;
  std::string reason;
};

}  // namespace fusecomm::sharp
