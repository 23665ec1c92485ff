#include "sharp/findings.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "comm/core/text.h"
#include "comm/core/wire.h"
#include "comm/os/machine.h"
#include "sharp/variables.h"

namespace fusecomm::sharp {
namespace {

size_t IndexOf(Function function) { return static_cast<size_t>(function); }

// A probe that was kept from the switch, and what ran it instead.
struct Miss {
  Function function;
  std::string_view algorithm;

  // As NCCL_ALGO spells them.
  std::string Remedy() const {
    return absl::AsciiStrToLower(absl::StrCat(kFunctionNames[IndexOf(function)], ":^",
                                              absl::StrReplaceAll(algorithm, {{"_", ""}})));
  }
  std::string Preference() const {
    constexpr std::array kNames = {"all-reduce", "reduce-scatter", "all-gather"};
    return absl::StrCat("NCCL prefers ", algorithm, " for the ", kNames[IndexOf(function)]);
  }
};

void Explain(Findings& findings, const std::optional<Miss>& miss, const GroupInfo& group, Use use) {
  using Cause = Findings::Cause;
  const auto say = [&](Cause cause, const auto&... words) {
    findings.cause = cause;
    findings.reason = absl::StrCat(words...);
  };
  const uint64_t sizes = findings.SizesFor(use);
  if (sizes >= kLargestProbeBytes) return;
  const bool works = std::ranges::count(findings.states, State::kActive) > 0;
  const std::optional<std::string> obstacle = sizes == 0 ? FindObstacle(group, use) : std::nullopt;
  const std::string remedy = miss ? absl::StrCat("set NCCL_ALGO='", miss->Remedy(), "'") : "";
  if (obstacle) {
    say(Cause::kObstacle, *obstacle);
  } else if (!works && group.refusal != Refusal::kNone) {
    say(Cause::kRefusal, "the switch has refused the group",
        group.refusal == Refusal::kNow ? "" : ", or an earlier one of this process",
        "; it may have no free tree, or no manager that serves this job (NCCL_DEBUG=WARN shows "
        "more)");
  } else if (!miss) {
    say(Cause::kNoEvidence, "no evidence: ", WhyNoEvidence());
  } else if (sizes != 0) {
    say(Cause::kNone, "the switch works, but ", miss->Preference(), " at ",
        FormatBytes(kLargestProbeBytes), "; choose buckets of at most ",
        FormatBytes(std::bit_floor(sizes)), ", or ", remedy);
  } else {
    say(Cause::kPreference, works ? "the switch works, but " : "NCCL reports no refusal, but ",
        miss->Preference(), ", and uses the switch for it at no size up to ",
        FormatBytes(kLargestProbeBytes), "; to keep it from that, ", remedy,
        use == Use::kShards
            ? ". For this call the switch also takes NVSwitch, and a NIC for each rank"
            : "");
  }
}

}  // namespace

std::vector<Probe> ProbesOf(Function function, int ranks) {
  std::vector<Probe> probes;
  for (size_t bytes = kSmallestProbeBytes; bytes <= kLargestProbeBytes; bytes *= 2) {
    const size_t floats = bytes / sizeof(float) / (function == Function::kAllReduce ? 1 : ranks);
    if (floats > 0)
      probes.push_back(
          {function, bytes, floats * (function == Function::kAllGather ? sizeof(float) : 1)});
  }
  return probes;
}

Findings Findings::Of(std::span<const Probe> probes, const AlgorithmCounts& counts, GroupInfo group,
                      Use use) {
  // NCCL chooses no algorithm for a single rank, and an old one takes only the variable.
  const bool is_possible = group.ranks > 1 && (group.nccl_version >= kFirstVersionWithOption ||
                                               EnvironmentVariable("NCCL_COLLNET_ENABLE") == "1");
  Findings findings;
  for (const Function function : kFunctions) {
    findings.states[IndexOf(function)] =
        is_possible && AllowsSwitch(function) ? State::kUnknown : State::kInactive;
  }
  std::optional<Miss> miss;
  for (const Probe& probe : probes) {
    const size_t index = IndexOf(probe.function);
    const char* const algorithm = counts.latest[index][std::bit_width(probe.count)];
    if (algorithm == nullptr) continue;
    if (counts.UsesSwitch(algorithm)) {
      findings.sizes[index] |= probe.bytes;
    } else if (Needs(use, probe.function) && probe.bytes == kLargestProbeBytes && !miss) {
      miss = {probe.function, algorithm};
    }
    findings.states[index] = findings.sizes[index] != 0 ? State::kActive : State::kInactive;
  }
  if (counts.nodes > 0) group.nodes = counts.nodes;
  Explain(findings, miss, group, use);
  return findings;
}

uint64_t Findings::SizesFor(Use use) const {
  uint64_t common = ~uint64_t{0};
  for (const Function function : kFunctions) {
    if (Needs(use, function)) common &= sizes[IndexOf(function)];
  }
  return common;
}

std::string Findings::Encode() const {
  WireWriter writer;
  for (size_t i = 0; i < kFunctions.size(); ++i)
    writer.Number(static_cast<uint64_t>(states[i])).Number(sizes[i]);
  return writer.Number(static_cast<uint64_t>(cause)).Text(reason).bytes();
}

Findings Findings::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  Findings findings;
  for (size_t i = 0; i < kFunctions.size(); ++i) {
    findings.states[i] = static_cast<State>(reader.Number());
    findings.sizes[i] = reader.Number();
  }
  findings.cause = static_cast<Cause>(reader.Number());
  findings.reason = reader.Text();
  return findings;
}

}  // namespace fusecomm::sharp
