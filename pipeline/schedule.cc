#include "pipeline/schedule.h"

#include <algorithm>

namespace fusecomm::pipeline {
namespace {

// No group, the last included, is shorter than the pipeline is deep.
int FewestContiguous(int stages, int micro_batches) {
  for (int group = stages; group < micro_batches; ++group) {
    if (micro_batches % group == 0 || micro_batches % group >= stages) return group;
  }
  return micro_batches;
}

}  // namespace

absl::StatusOr<Schedule> Schedule::Create(Shape shape) {
  if (shape.stages < 1 || shape.stages > kMaxStages)
    return Invalid("there are ", shape.stages, " stages; a pipeline takes 1 to ", kMaxStages);
  if (shape.micro_batches < 1)
    return Invalid("there are ", shape.micro_batches, " micro-batches; there must be at least 1");
  if (shape.chunks < 1)
    return Invalid("there are ", shape.chunks, " chunks; there must be at least 1");
  if (int64_t{shape.micro_batches} * shape.chunks > kMaxForwardSteps / shape.stages) {
    return Invalid(shape.stages, " stages x ", shape.chunks, " chunks x ", shape.micro_batches,
                   " micro-batches is over the limit of ", kMaxForwardSteps);
  }
  if (shape.contiguous < 0 || shape.contiguous > shape.micro_batches) {
    return Invalid("contiguous is ", shape.contiguous, "; it must be from 1 to the ",
                   shape.micro_batches, " micro-batches");
  }
  if (shape.contiguous == 0) shape.contiguous = FewestContiguous(shape.stages, shape.micro_batches);
  return Schedule(shape);
}

std::string Schedule::Describe() const {
  constexpr std::array kNames = {"1F1B", "all-forward-all-backward", "forward only"};
  const char* name = kNames[static_cast<size_t>(shape_.order)];
  if (shape_.chunks == 1)
    return absl::StrCat(name, ", ", shape_.stages, " stages, ", shape_.micro_batches,
                        " micro-batches");
  return absl::StrCat("interleaved ", name, ", ", shape_.stages, " stages x ", shape_.chunks,
                      " chunks, ", shape_.micro_batches, " micro-batches, ", shape_.contiguous,
                      " contiguous");
}

int Schedule::WarmUpOf(int rank) const {
  const int forwards = shape_.micro_batches * shape_.chunks;
  const int later_ranks = shape_.stages - 1 - rank;
  if (shape_.order != Order::kOneForwardOneBackward) return forwards;
  // Interleaved, a rank runs two steps ahead of the next, which leaves room for the transfers.
  return std::min(forwards, shape_.chunks == 1
                                ? later_ranks
                                : 2 * later_ranks + (shape_.chunks - 1) * shape_.contiguous);
}

// Micro-batches go in groups, and each group through all chunks before the next: first to last
// going forward, and last to first going backward.
std::vector<Step> Schedule::StepsOf(int rank) const {
  std::vector<Step> forwards;
  std::vector<Step> backwards;
  for (int first = 0; first < shape_.micro_batches; first += shape_.contiguous) {
    for (int chunk = 0; chunk < shape_.chunks; ++chunk) {
      for (int micro_batch = first;
           micro_batch < std::min(first + shape_.contiguous, shape_.micro_batches); ++micro_batch) {
        forwards.push_back({true, micro_batch, chunk * shape_.stages + rank});
        backwards.push_back(
            {false, micro_batch, (shape_.chunks - 1 - chunk) * shape_.stages + rank});
      }
    }
  }
  if (shape_.order == Order::kForwardOnly) return forwards;

  const size_t warm_up = WarmUpOf(rank);
  std::vector<Step> steps;
  for (size_t i = 0; i < forwards.size() + warm_up; ++i) {
    if (i < forwards.size()) steps.push_back(forwards[i]);
    if (i >= warm_up) steps.push_back(backwards[i - warm_up]);
  }
  return steps;
}

std::optional<Step> Schedule::Neighbour(Step step, int offset) const {
  step.part += offset;
  if (step.part < 0 || step.part >= parts()) return std::nullopt;
  return step;
}

int PeakActivations(const std::vector<Step>& steps) {
  int held = 0;
  int peak = 0;
  for (const Step& step : steps) {
    held += step.forward ? 1 : -1;
    peak = std::max(peak, held);
  }
  return peak;
}

}  // namespace fusecomm::pipeline
