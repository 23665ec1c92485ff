// How much of a call hides behind compute, after the non-blocking tests of the OSU benchmarks.
#pragma once

#include <algorithm>
#include <functional>

#include "tools/measure/benchmark_group.h"

namespace fusecomm::tools {

// Means over the iterations and the ranks.
struct Overlap {
  double call_us;     // Started and waited for at once.
  double compute_us;  // Alone. It is made about as long as the call.
  double both_us;     // With the compute between the start and the wait.

  double hidden_share() const { return std::clamp(1 - (both_us - compute_us) / call_us, 0.0, 1.0); }
};

// Collective. `start` begins one call.
Overlap MeasureOverlap(const BenchmarkGroup& group, int iterations,
                       const std::function<fusecomm_status(fusecomm_request**)>& start);

}  // namespace fusecomm::tools
