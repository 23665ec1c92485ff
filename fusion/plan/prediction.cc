#include "fusion/plan/prediction.h"

#include <algorithm>
#include <cmath>

#include "fusion/plan/exposed_time.h"

namespace fusecomm {

double AllReduceSeconds(Algorithm algorithm, const Cluster& cluster, size_t bytes) {
  if (cluster.hosts == 1) return 0;
  const double hosts = cluster.hosts;
  const double once = static_cast<double>(bytes) / cluster.bandwidth;
  switch (algorithm) {
    case Algorithm::kRing:  // Twice around, with a host's share in each step.
      return 2 * (hosts - 1) * (cluster.latency + once / hosts);
    case Algorithm::kTree:  // Up and down two pipelined trees, in which a host sends everything
                            // twice.
      return 2 * std::ceil(std::log2(hosts)) * cluster.latency +
             (cluster.hosts == 2 ? 1 : 2) * once;
    default:  // Up to the switch and down again is one way between hosts.
      return cluster.latency + once;
  }
}

Prediction Predict(const Plan& plan, Algorithm algorithm, const Cluster& cluster,
                   double backward_seconds) {
  std::vector<double> arrivals(plan.tensors().size());
  double elements = 0;
  for (size_t i = arrivals.size(); i-- > 0;)
    arrivals[i] = elements += static_cast<double>(plan.tensors()[i].count);
  for (double& arrival : arrivals) arrival *= backward_seconds / std::max(elements, 1.0);

  const auto cost = [&](size_t bytes) { return AllReduceSeconds(algorithm, cluster, bytes); };
  Prediction prediction{.exposed = ExposedSeconds(plan, arrivals, cost)};
  for (const Bucket& bucket : plan.buckets()) prediction.communication += cost(bucket.bytes());
  return prediction;
}

absl::StatusOr<std::vector<Plan>> CandidatePlans(const Plan& plan) {
  std::vector<Plan> candidates;
  for (PlanPolicy policy{.bucket_bytes = 256 * kKiB}; policy.bucket_bytes <= 1024 * kMiB;
       policy.bucket_bytes *= 2) {
    FUSECOMM_ASSIGN_OR_RETURN(Plan candidate, Plan::Create(plan.tensors(), policy));
    candidates.push_back(std::move(candidate));
  }
  return candidates;
}

const Plan& SuggestPlan(const std::vector<Plan>& candidates, Algorithm algorithm,
                        const Cluster& cluster, double backward_seconds) {
  std::vector<double> exposed(candidates.size());
  std::ranges::transform(candidates, exposed.begin(), [&](const Plan& plan) {
    return Predict(plan, algorithm, cluster, backward_seconds).exposed;
  });
  const double least = std::ranges::min(exposed);
  return candidates[std::ranges::find_if(exposed,
                                         [least](double each) { return each <= least * 1.01; }) -
                    exposed.begin()];
}

}  // namespace fusecomm
