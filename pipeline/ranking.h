// Finds the schedule that suits a model's times and a bound on memory, by simulating them all.
#pragma once

#include <vector>

#include "pipeline/simulator.h"

namespace fusecomm::pipeline {

struct Candidate {
  Shape shape;
  Costs costs;  // Of one of its chunks.
  Summary summary;

  // In micro-batches of a whole stage, of which 1F1B holds one for each stage.
  double activations() const {
    return static_cast<double>(summary.peak_activations) / shape.chunks;
  }
};

struct RankingQuestion {
  int stages;
  int micro_batches;
  Costs of_stage;  // Cutting a stage into chunks divides its compute, but not a transfer.
  int most_chunks;
  double most_activations;
};

// Those within the bound, fastest first, and at least one. Ties go to the one that holds less.
absl::StatusOr<std::vector<Candidate>> RankSchedules(const RankingQuestion& question);

}  // namespace fusecomm::pipeline
