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

// The first two numbers are those of the C ABI.
enum class Order : uint8_t {
  kOneForwardOneBackward,  // Interleaved, with more than one chunk.
  kAllForwardAllBackward,
  kForwardOnly,
};

struct Shape {
  Order order = Order::kOneForwardOneBackward;
  int stages = 1;  // Ranks.
  int micro_batches = 1;
  int chunks = 1;      // Of the model, on each rank.
  int contiguous = 0;  // Micro-batches that a chunk takes in a row. 0: the fewest that always work.
};

// The model is cut into stages x chunks parts. Chunk c of rank r is part c x stages + r.
struct Step {
  bool forward;
  int micro_batch;
  int part;

  bool operator==(const Step&) const = default;
};

class Schedule {
 public:
  // Refuses bad numbers. Whether the order can run is for Program to find.
  static absl::StatusOr<Schedule> Create(Shape shape);

  const Shape& shape() const { return shape_; }
  int parts() const { return shape_.stages * shape_.chunks; }
  int RankOf(const Step& step) const { return step.part % shape_.stages; }
  int ChunkOf(const Step& step) const { return step.part / shape_.stages; }
  // "interleaved 1F1B, 4 stages x 2 chunks, 8 micro-batches, 4 contiguous"
  std::string Describe() const;

  // The forward steps before the rank starts to alternate.
  int WarmUpOf(int rank) const;
  std::vector<Step> StepsOf(int rank) const;

  // The step whose output this one receives, and the one that receives its own.
  std::optional<Step> SourceOf(const Step& step) const {
    return Neighbour(step, step.forward ? -1 : 1);
  }
  std::optional<Step> TargetOf(const Step& step) const {
    return Neighbour(step, step.forward ? 1 : -1);
  }
  // Numbers all steps from 0, for tables.
  size_t IndexOf(const Step& step) const {
    return (static_cast<size_t>(step.micro_batch) * parts() + step.part) * 2 +
           (step.forward ? 0 : 1);
  }
  size_t index_count() const { return size_t{2} * shape_.micro_batches * parts(); }

 private:
  explicit Schedule(Shape shape) : shape_(shape) {}
  std::optional<Step> Neighbour(Step step, int offset) const;

  Shape shape_;
};

// The most forward steps that await their backward step, each holding its activations.
int PeakActivations(const std::vector<Step>& steps);

}  // namespace fusecomm::pipeline
