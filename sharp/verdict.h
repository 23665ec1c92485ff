// Whether a group has SHARP, on NCCL's evidence, and if not, why.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "sharp/prerequisites.h"
#include "sharp/profiler.h"

namespace fusecomm::sharp {

// The numbers are those of the C ABI.
enum class State : uint8_t { kInactive, kActive, kUnknown };
inline constexpr auto kStateNames = std::to_array<std::string_view>({"no", "yes", "unknown"});

struct Verdict {
  State state = State::kInactive;
  std::string reason;  // Empty if it is active.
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

  // This rank's verdict. From now on, collectives count as being in the switch or as fallbacks.
  Verdict EndProbe(GroupInfo group);
  Report ReportWith(const Verdict& verdict) const;

 private:
  ProfilerSubscription subscription_;
  uint64_t probes_in_switch_ = 0;
  uint64_t probes_elsewhere_ = 0;
  std::atomic<uint64_t> bypasses_ = 0;
  std::atomic<bool> had_unsupported_op_ = false;
};

}  // namespace fusecomm::sharp
