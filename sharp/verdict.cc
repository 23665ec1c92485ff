#include "sharp/verdict.h"

#include "absl/strings/str_cat.h"

namespace fusecomm::sharp {

Verdict Evidence::EndProbe(GroupInfo group) {
  const AlgorithmCounts& counts = subscription_.counts();
  probes_in_switch_ = counts.in_switch;
  probes_elsewhere_ = counts.elsewhere;
  if (counts.in_switch > 0) return {State::kActive};
  if (counts.nodes > 0) group.nodes = counts.nodes;
  if (counts.elsewhere == 0 && group.ranks > 1) {
    const std::optional<std::string> obstacle = FindObstacle(group);
    return {State::kUnknown, absl::StrCat("no evidence: ", WhyNoEvidence(),
                                          obstacle ? "; besides, " + *obstacle : "")};
  }
  return {State::kInactive,
          FindObstacle(group).value_or(
              "NCCL ran the probe without it: the switch has refused the group, or NCCL expects "
              "another algorithm to be faster (NCCL_DEBUG=WARN shows a refusal)")};
}

Report Evidence::ReportWith(const Verdict& verdict) const {
  const AlgorithmCounts& counts = subscription_.counts();
  Report report{.verdict = verdict, .in_switch = counts.in_switch - probes_in_switch_};
  report.nvls = counts.nvls > 0                           ? State::kActive
                : counts.in_switch + counts.elsewhere > 0 ? State::kInactive
                                                          : State::kUnknown;
  if (verdict.state != State::kActive) return report;
  report.fallbacks = counts.elsewhere - probes_elsewhere_ + bypasses_;
  if (had_unsupported_op_ || bypasses_ > 0) {
    report.verdict.reason = "some calls had a dtype or op that the switch cannot do";
  } else if (report.fallbacks > 0) {
    report.verdict.reason =
        "NCCL ran some calls without it, as it does for small sizes and for a dtype that the "
        "switch cannot do";
  }
  return report;
}

}  // namespace fusecomm::sharp
