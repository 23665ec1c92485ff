#include "tools/commands/pipeline_ranking.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "tools/commands/command.h"

namespace fusecomm::tools {
namespace {

using pipeline::Candidate;

const std::string& WordOf(const Candidate& candidate) {
  return kScheduleWords[static_cast<size_t>(candidate.shape.order)];
}

std::string FlagsOf(const Candidate& candidate) {
  const auto& [shape, costs, summary] = candidate;
  const bool interleaved = shape.chunks > 1 && shape.order != pipeline::Order::kZeroBubbleV;
  return absl::StrFormat(
      "--stages %d --micro-batches %d --schedule %s --chunks %d%s --forward-ms %g --backward-ms %g "
      "--weight-ms %g --transfer-ms %g",
      shape.stages, shape.micro_batches, WordOf(candidate), shape.chunks,
      interleaved ? absl::StrCat(" --contiguous ", shape.contiguous) : "", costs.forward,
      costs.backward, costs.weights, costs.transfer);
}

}  // namespace

void PrintRanking(const std::vector<Candidate>& ranking, bool json) {
  constexpr size_t kMostRows = 12;
  if (json) {
    Json report = {{"flags", FlagsOf(ranking.front())}};
    for (const Candidate& each : ranking) {
      report["ranking"].push_back({{"schedule", WordOf(each)},
                                   {"chunks", each.shape.chunks},
                                   {"contiguous", each.shape.contiguous},
                                   {"step_ms", each.summary.step},
                                   {"bubble_fraction", each.summary.bubble_fraction},
                                   {"activations", each.activations()},
                                   {"flags", FlagsOf(each)}});
    }
    return PrintJson(report);
  }
  absl::PrintF("schedule  chunks  contiguous    step ms  bubble  activations of a stage\n");
  for (const Candidate& each : std::span(ranking).first(std::min(kMostRows, ranking.size()))) {
    absl::PrintF("%-8s  %6d  %10d  %9.1f  %5.1f%%  %22.4g\n", WordOf(each), each.shape.chunks,
                 each.shape.contiguous, each.summary.step, 100 * each.summary.bubble_fraction,
                 each.activations());
  }
  absl::PrintF("\nSimulated; %d fit. The best:\n%s\n", ranking.size(), FlagsOf(ranking.front()));
}

}  // namespace fusecomm::tools
