#include "sharp/verdict.h"

namespace fusecomm::sharp {

void Evidence::EndProbes() {
  probes_in_switch_ = counts().in_switch;
  probes_elsewhere_ = counts().elsewhere;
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
  } else if (report.fallbacks > 0 && verdict.reason.empty()) {
    report.verdict.reason =
        "NCCL ran some calls without it, as it does for small sizes and for a dtype that the "
        "switch cannot do";
  }
  return report;
}

}  // namespace fusecomm::sharp
