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

const char* LetterOf(Phase phase) {
  return std::array{"F", "B", "I", "W"}[static_cast<size_t>(phase)];
}

const char* Name(Phase phase) {
  constexpr std::array kNames = {"forward", "backward", "input gradient", "weight gradient"};
  return kNames[static_cast<size_t>(phase)];
}

absl::StatusOr<Schedule> Schedule::Create(Shape shape) {
  if (shape.stages < 1 || shape.stages > kMaxStages)
    return Invalid("there are ", shape.stages, " stages; a pipeline takes 1 to ", kMaxStages);
  if (shape.micro_batches < 1)
    return Invalid("there are ", shape.micro_batches, " micro-batches; there must be at least 1");
  if (shape.chunks < 1)
    return Invalid("there are ", shape.chunks, " chunks; there must be at least 1");
  if (shape.order == Order::kZeroBubbleV && shape.chunks != 2)
    return Invalid("ZB-V takes two chunks on each rank, not ", shape.chunks);
  if (int64_t{shape.micro_batches} * shape.chunks > kMaxForwardSteps / shape.stages) {
    return Invalid(shape.stages, " stages x ", shape.chunks, " chunks x ", shape.micro_batches,
                   " micro-batches is over the limit of ", kMaxForwardSteps);
  }
  if (shape.contiguous < 0 || shape.contiguous > shape.micro_batches) {
    return Invalid("contiguous is ", shape.contiguous, "; it must be from 1 to the ",
                   shape.micro_batches, " micro-batches");
  }
  if (shape.order == Order::kZeroBubbleV) shape.contiguous = 1;
  if (shape.contiguous == 0) shape.contiguous = FewestContiguous(shape.stages, shape.micro_batches);
  return Schedule(shape);
}

std::string Schedule::Describe() const {
  constexpr std::array kNames = {"1F1B", "all-forward-all-backward", "ZB-H1", "ZB-V"};
  const char* name =
      shape_.forward_only ? "forward only" : kNames[static_cast<size_t>(shape_.order)];
  if (shape_.chunks == 1 || is_v())
    return absl::StrCat(name, ", ", shape_.stages, " stages, ", shape_.micro_batches,
                        " micro-batches");
  return absl::StrCat("interleaved ", name, ", ", shape_.stages, " stages x ", shape_.chunks,
                      " chunks, ", shape_.micro_batches, " micro-batches, ", shape_.contiguous,
                      " contiguous");
}

int Schedule::WarmUpOf(int rank) const {
  const int forwards = shape_.micro_batches * shape_.chunks;
  if (shape_.order == Order::kAllForwardAllBackward || shape_.forward_only) return forwards;
  // Interleaved 1F1B runs two steps ahead of the next rank, which leaves room for the transfers.
  const int lead = shape_.chunks > 1 && !splits_backward() ? 2 : 1;
  return std::min(forwards,
                  lead * (shape_.stages - 1 - rank) + (shape_.chunks - 1) * shape_.contiguous);
}

std::vector<Step> Schedule::StepsOf(int rank) const {
  std::vector<Step> steps = is_v() ? VSteps(rank) : AlternatingSteps(rank);
  if (shape_.forward_only) std::erase_if(steps, [](const Step& step) { return !step.forward(); });
  return steps;
}

// Micro-batches go in groups, and each group through all chunks before the next: first to last
// going forward, and last to first going backward.
std::vector<Step> Schedule::AlternatingSteps(int rank) const {
  std::vector<Step> forwards;
  std::vector<Step> backwards;
  for (int first = 0; first < shape_.micro_batches; first += shape_.contiguous) {
    for (int chunk = 0; chunk < shape_.chunks; ++chunk) {
      for (int micro_batch = first;
           micro_batch < std::min(first + shape_.contiguous, shape_.micro_batches); ++micro_batch) {
        forwards.push_back({Phase::kForward, micro_batch, PartOf(rank, chunk)});
        backwards.push_back({splits_backward() ? Phase::kInputGradient : Phase::kBackward,
                             micro_batch, PartOf(rank, shape_.chunks - 1 - chunk)});
      }
    }
  }
  const size_t count = forwards.size();
  const size_t backward_lag = WarmUpOf(rank);
  const size_t weight_lag = backward_lag + rank;
  std::vector<Step> steps;
  for (size_t i = 0; i < count + weight_lag; ++i) {
    if (i < count) steps.push_back(forwards[i]);
    if (i >= backward_lag && i < count + backward_lag) steps.push_back(backwards[i - backward_lag]);
    if (i >= weight_lag && splits_backward())
      steps.push_back(backwards[i - weight_lag].In(Phase::kWeightGradient));
  }
  return steps;
}

// Qi et al., "Zero Bubble Pipeline Parallelism", section 6. The pattern is that of enough
// micro-batches to fill the V, and those that do not exist are left out.
std::vector<Step> Schedule::VSteps(int rank) const {
  struct Turn {
    Phase phase;
    int chunk;
  };
  constexpr Turn kF0{Phase::kForward, 0};
  constexpr Turn kF1{Phase::kForward, 1};
  constexpr Turn kI0{Phase::kInputGradient, 0};
  constexpr Turn kI1{Phase::kInputGradient, 1};
  constexpr Turn kW0{Phase::kWeightGradient, 0};
  constexpr Turn kW1{Phase::kWeightGradient, 1};
  std::vector<Step> steps;
  std::array<std::array<int, 2>, 4> taken{};
  const auto repeat = [&](int times, std::initializer_list<Turn> pattern) {
    for (int i = 0; i < times; ++i) {
      for (const auto& [phase, chunk] : pattern) {
        const int micro_batch = taken[static_cast<size_t>(phase)][chunk]++;
        if (micro_batch < shape_.micro_batches)
          steps.push_back({phase, micro_batch, PartOf(rank, chunk)});
      }
    }
  };
  const int to_bottom = shape_.stages - rank;
  repeat(2 * to_bottom - 1, {kF0});
  repeat(rank, {kF1, kF0});
  repeat(to_bottom, {kF1, kI1, kW1});
  repeat(std::max(shape_.micro_batches, parts() - 1) - shape_.stages,
         {kF0, kI0, kW0, kF1, kI1, kW1});
  repeat(rank, {kI0, kI1});
  repeat(to_bottom, {kI0, kW0});
  repeat(rank, {kW1});
  repeat(rank, {kW0});
  return steps;
}

std::optional<Step> Schedule::Neighbour(Step step, int offset) const {
  step.part += offset;
  if (step.part < 0 || step.part >= parts() || step.phase == Phase::kWeightGradient)
    return std::nullopt;
  return step;
}

int PeakActivations(const std::vector<Step>& steps) {
  int held = 0;
  int peak = 0;
  for (const Step& step : steps) {
    held += step.forward() ? 1 : step.is_last_use() ? -1 : 0;
    peak = std::max(peak, held);
  }
  return peak;
}

}  // namespace fusecomm::pipeline
