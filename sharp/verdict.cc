#include "sharp/verdict.h"

#include "absl/strings/str_cat.h"

namespace fusecomm::sharp {

State Evidence::EndProbe() {
  const AlgorithmCounts& counts = subscription_.counts();
  const bool in_switch = counts.in_switch > probes_in_switch_;
  const bool elsewhere = counts.elsewhere > probes_elsewhere_;
  probes_in_switch_ = counts.in_switch;
  probes_elsewhere_ = counts.elsewhere;
  return in_switch ? State::kActive : elsewhere ? State::kInactive : State::kUnknown;
}

std::string Evidence::Explain(State state, GroupInfo group) const {
  if (const int nodes = subscription_.counts().nodes; nodes > 0) group.nodes = nodes;
  const std::optional<std::string> obstacle = FindObstacle(group);
  if (state == State::kUnknown)
    return absl::StrCat("no evidence: ", WhyNoEvidence(),
                        obstacle ? "; besides, " + *obstacle : "");
  if (obstacle) return *obstacle;
  if (!PluginHasDevice())
    return "the plugin has found no device that can reach a SHARP switch (NCCL_DEBUG=INFO shows "
           "its search)";
  return "NCCL ran the probe without it: the switch has refused the group, or NCCL expects another "
         "algorithm to be faster (NCCL_DEBUG=WARN shows a refusal)";
}

Report Evidence::ReportWith(const Verdict& verdict) const {
  const AlgorithmCounts& counts = subscription_.counts();
  Report report{.verdict = verdict, .in_switch = counts.in_switch - probes_in_switch_};
  report.nvls = counts.nvls > 0                           ? State::kActive
                : counts.in_switch + counts.elsewhere > 0 ? State::kInactive
                                                          : State::kUnknown;
  if (verdict.state != State::kActive) return report;
  report.fallbacks = counts.elsewhere - probes_elsewhere_ + bypasses_ + uneven_;
  if (had_unsupported_op_ || bypasses_ > 0) {
    report.verdict.reason = "some calls had a dtype or op that the switch cannot do";
  } else if (uneven_ > 0) {
    report.verdict.reason =
        "some calls had uneven parts, as shards of whole tensors do, which the switch cannot take";
  } else if (report.fallbacks > 0) {
    report.verdict.reason =
        "NCCL ran some calls without it, as it does for small sizes and for a dtype that the "
        "switch cannot do";
  }
  return report;
}

}  // namespace fusecomm::sharp
