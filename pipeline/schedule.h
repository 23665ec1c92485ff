// Pipeline schedules: the order in which each rank computes, as a plain value.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "comm/os/status.h"

namespace fusecomm::pipeline {

inline constexpr int kMaxStages = 1024;
// Stages x chunks x micro-batches.
inline constexpr int64_t kMaxForwardSteps = 1'000'000;

// The numbers are those of the C ABI.
enum class Order : uint8_t {
  kOneForwardOneBackward,  // Interleaved, with more than one chunk.
  kAllForwardAllBackward,
  kZeroBubbleH1,  // 1F1B, in which rank r keeps r weight steps back to fill its bubbles.
  kZeroBubbleV,   // Two chunks: the model goes down the ranks, and back up.
};

// The numbers are those of the C ABI. The zero-bubble orders split backward into the last two.
enum class Phase : uint8_t { kForward, kBackward, kInputGradient, kWeightGradient };

// "F", "B", "I" or "W".
const char* LetterOf(Phase phase);
const char* Name(Phase phase);

struct Shape {
  Order order = Order::kOneForwardOneBackward;
  int stages = 1;  // Ranks.
  int micro_batches = 1;
  int chunks = 1;      // Of the model, on each rank.
  int contiguous = 0;  // Micro-batches that a chunk takes in a row. 0: the fewest that always work.
  bool forward_only = false;
};

// The model is cut into stages x chunks parts.
struct Step {
  Phase phase;
  int micro_batch;
  int part;

  bool forward() const { return phase == Phase::kForward; }
  // Nothing of its forward step is needed afterwards.
  bool is_last_use() const { return phase == Phase::kBackward || phase == Phase::kWeightGradient; }
  Step In(Phase other) const { return {other, micro_batch, part}; }
  bool operator==(const Step&) const = default;
};

class Schedule {
 public:
  // Refuses bad numbers. Whether the order can run is for Program to find.
  static absl::StatusOr<Schedule> Create(Shape shape);

  const Shape& shape() const { return shape_; }
  int parts() const { return shape_.stages * shape_.chunks; }
  bool is_v() const { return shape_.order == Order::kZeroBubbleV; }
  bool splits_backward() const { return shape_.order >= Order::kZeroBubbleH1; }
  // Chunk c of rank r is part c x stages + r, except that a V's second chunks run the other way.
  int PartOf(int rank, int chunk) const {
    return is_v() && chunk == 1 ? parts() - 1 - rank : chunk * shape_.stages + rank;
  }
  int RankOf(int part) const {
    return is_v() && part >= shape_.stages ? parts() - 1 - part : part % shape_.stages;
  }
  int RankOf(const Step& step) const { return RankOf(step.part); }
  int ChunkOf(const Step& step) const { return step.part / shape_.stages; }
  // "interleaved 1F1B, 4 stages x 2 chunks, 8 micro-batches, 4 contiguous"
  std::string Describe() const;

  // The forward steps before the rank starts to alternate, except in a V.
  int WarmUpOf(int rank) const;
  std::vector<Step> StepsOf(int rank) const;

  // The step whose output this one receives, and the one that receives its own.
  std::optional<Step> SourceOf(const Step& step) const {
    return Neighbour(step, step.forward() ? -1 : 1);
  }
  std::optional<Step> TargetOf(const Step& step) const {
    return Neighbour(step, step.forward() ? 1 : -1);
  }
  // Whether its output goes to another rank, and whether that is the next one round the ring.
  bool Sends(const Step& step) const {
    const std::optional<Step> target = TargetOf(step);
    return target && RankOf(*target) != RankOf(step);
  }
  bool SendsToNext(const Step& step) const {
    return step.forward() != (is_v() && step.part >= shape_.stages);
  }
  // Numbers all steps from 0, for tables.
  size_t IndexOf(const Step& step) const {
    const size_t phase = step.forward() ? 0 : step.phase == Phase::kWeightGradient ? 2 : 1;
    return (static_cast<size_t>(step.micro_batch) * parts() + step.part) * 3 + phase;
  }
  size_t index_count() const { return size_t{3} * shape_.micro_batches * parts(); }

 private:
  explicit Schedule(Shape shape) : shape_(shape) {}
  std::optional<Step> Neighbour(Step step, int offset) const;
  std::vector<Step> AlternatingSteps(int rank) const;
  std::vector<Step> VSteps(int rank) const;

  Shape shape_;
};

// The most forward steps that await the end of their backward pass, each holding its activations.
int PeakActivations(const std::vector<Step>& steps);

}  // namespace fusecomm::pipeline
