// Plays a program through without running it, to time it.
#pragma once

#include <vector>

#include "pipeline/program.h"

namespace fusecomm::pipeline {

// In any one unit. A transfer takes its time from when the send and the recv are posted.
struct Costs {
  double forward = 1;
  double backward = 2;
  double transfer = 0;
  double weights = backward / 2;  // The part of `backward` that can be put off.

  double Of(Phase phase) const {
    return std::array{forward, backward, backward - weights, weights}[static_cast<size_t>(phase)];
  }
};

struct Interval {
  double start = 0;
  double end = 0;
};

struct Timeline {
  std::vector<std::vector<Interval>> steps;  // By rank, in the order of its steps.
  std::vector<Interval> transfers;           // By the index of the producer.
  double length = 0;
};

// Fails if it would deadlock. With `one_at_a_time`, a communicator runs its requests in turn.
absl::StatusOr<Timeline> Simulate(const Program& program, const Costs& costs,
                                  bool one_at_a_time = false);

struct Summary {
  double step = 0;
  double bubble_fraction = 0;  // Idle over busy time, if transfers took none.
  double exposed = 0;          // What transfers add to the step.
  double steady_idle = 0;      // The mean over the ranks.
  int peak_activations = 0;
};
absl::StatusOr<Summary> Summarise(const Program& program, const Costs& costs);

// How long the rank idles between its first backward step and its last forward one.
double SteadyIdle(const std::vector<Step>& steps, const std::vector<Interval>& times);

}  // namespace fusecomm::pipeline
