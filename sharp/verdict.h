// Whether a group has SHARP, on NCCL's evidence, and if not, why.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "sharp/profiler.h"

namespace fusecomm::sharp {

// The numbers are those of the C ABI.
enum class State : uint8_t { kInactive, kActive, kUnknown };
inline constexpr auto kStateNames = std::to_array<std::string_view>({"no", "yes", "unknown"});

struct Verdict {
  State state = State::kInactive;
  std::string reason;  // Empty if it is active for a default bucket.
  State reduce_scatter = State::kInactive;
  State all_gather = State::kInactive;
  // The probed sizes from which and up to which it is active, or zeros.
  size_t smallest_bytes = 0;
  size_t largest_bytes = 0;
};

struct Report {
  Verdict verdict;
  State nvls = State::kInactive;
  // Collectives since the probe.
  uint64_t in_switch = 0;
  uint64_t fallbacks = 0;
};

// What is known of one NCCL communicator's collectives. It must outlive that.
class Evidence {
 public:
  // For the communicator's config.
  const char* name() const { return subscription_.name(); }

  // A reduction that NCCL never saw as such, and one with an op that no switch does.
  void NoteBypass() { ++bypasses_; }
  void NoteUnsupportedOp() { had_unsupported_op_ = true; }

  // A reduce-scatter or all-gather that had to be made of other calls.
  void NoteUnevenParts() { ++uneven_; }

  const AlgorithmCounts& counts() const { return subscription_.counts(); }
  // Later calls count in the report.
  void EndProbes();
  Report ReportWith(const Verdict& verdict) const;

 private:
  ProfilerSubscription subscription_;
  uint64_t probes_in_switch_ = 0;
  uint64_t probes_elsewhere_ = 0;
  std::atomic<uint64_t> bypasses_ = 0;
  std::atomic<uint64_t> uneven_ = 0;
  std::atomic<bool> had_unsupported_op_ = false;
};

}  // namespace fusecomm::sharp
