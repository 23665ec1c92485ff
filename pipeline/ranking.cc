#include "pipeline/ranking.h"

#include <algorithm>
#include <set>

namespace fusecomm::pipeline {
namespace {

constexpr int64_t kMostForwardSteps = 131'072;

// Each up to twice the stages, where the memory is tight, and from there doublings. 0 is the
// default.
std::set<int> ContiguousChoices(const Shape& shape) {
  constexpr int kMostInARow = 16;
  if (shape.chunks == 1 || shape.order == Order::kZeroBubbleV) return {0};
  std::set<int> choices = {0, shape.micro_batches};
  for (int i = 0; i < std::min(shape.stages, kMostInARow); ++i) choices.insert(shape.stages + i);
  for (int group = shape.stages; group < shape.micro_batches; group *= 2) choices.insert(group);
  choices.erase(choices.upper_bound(shape.micro_batches), choices.end());
  return choices;
}

void AddCandidates(Shape shape, const Costs& of_stage, std::vector<Candidate>& candidates) {
  const Costs costs{of_stage.forward / shape.chunks, of_stage.backward / shape.chunks,
                    of_stage.transfer, of_stage.weights / shape.chunks};
  std::set<int> tried;
  for (const int contiguous : ContiguousChoices(shape)) {
    shape.contiguous = contiguous;
    const absl::StatusOr<Program> program = Program::Create(shape, {});
    if (!program.ok() || !tried.insert(program->schedule.shape().contiguous).second) continue;
    if (const absl::StatusOr<Summary> summary = Summarise(*program, costs); summary.ok())
      candidates.push_back({program->schedule.shape(), costs, *summary});
  }
}

}  // namespace

absl::StatusOr<std::vector<Candidate>> RankSchedules(const RankingQuestion& question) {
  const int most_chunks = question.stages == 1 ? 1 : question.most_chunks;
  if (int64_t{question.stages} * question.micro_batches * most_chunks > kMostForwardSteps) {
    return Invalid("choosing takes up to ", kMostForwardSteps,
                   " forward steps (stages x chunks x micro-batches)");
  }
  std::vector<Candidate> candidates;
  for (int chunks = 1; chunks <= most_chunks; ++chunks) {
    for (const Order order : {Order::kOneForwardOneBackward, Order::kAllForwardAllBackward,
                              Order::kZeroBubbleH1, Order::kZeroBubbleV}) {
      AddCandidates({order, question.stages, question.micro_batches, chunks}, question.of_stage,
                    candidates);
    }
  }
  const double least = std::ranges::min(candidates, {}, &Candidate::activations).activations();
  if (least > question.most_activations) {
    return Invalid("no schedule holds only ", question.most_activations,
                   " activations of a stage; the least is ", least);
  }
  std::erase_if(candidates, [&](const Candidate& each) {
    return each.activations() > question.most_activations;
  });
  // In single precision, so that rounding breaks no tie.
  std::ranges::stable_sort(candidates, {}, [](const Candidate& each) {
    return std::pair(static_cast<float>(each.summary.step), each.activations());
  });
  return candidates;
}

}  // namespace fusecomm::pipeline
