// A model of what a step's gradient sync costs on a cluster that is not at hand.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "fusion/plan/plan.h"

namespace fusecomm {

struct Cluster {
  int hosts = 2;
  double latency = 0;    // Seconds that a message takes to another host.
  double bandwidth = 0;  // Bytes a second that a host sends, and at the same time receives.
};

enum class Algorithm : uint8_t { kRing, kTree, kInNetwork };
inline constexpr auto kAlgorithmNames = std::to_array<std::string_view>({"ring", "tree", "sharp"});

// Between hosts only: work inside a host is taken to hide under that.
double AllReduceSeconds(Algorithm algorithm, const Cluster& cluster, size_t bytes);

struct Prediction {
  double communication = 0;  // Seconds, of all buckets together.
  double exposed = 0;        // After the end of the backward pass.
};

// Each gradient takes a part of the backward pass in proportion to its size.
Prediction Predict(const Plan& plan, Algorithm algorithm, const Cluster& cluster,
                   double backward_seconds);

// The plans for each power of two from 256 KiB to 1 GiB, from which to suggest one.
absl::StatusOr<std::vector<Plan>> CandidatePlans(const Plan& plan);
// The smallest bucket size that comes within 1% of the least exposed time.
const Plan& SuggestPlan(const std::vector<Plan>& candidates, Algorithm algorithm,
                        const Cluster& cluster, double backward_seconds);

}  // namespace fusecomm
