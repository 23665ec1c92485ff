#include "fusion/plan/exposed_time.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace fusecomm {

double ExposedSeconds(const Plan& plan, std::span<const double> arrivals, BucketCost cost) {
  double now = 0;
  for (const Bucket& bucket : plan.buckets()) {
    for (const size_t tensor : bucket.tensors) now = std::max(now, arrivals[tensor]);
    now += cost(bucket.bytes());
  }
  return now - std::ranges::max(arrivals);
}

// Dynamic programming: finishing a prefix earlier never delays the rest, so the best way to end at
// a cut extends the best way to end at some earlier cut.
std::vector<size_t> BestCuts(std::span<const size_t> bytes, std::span<const double> arrivals,
                             BucketCost cost) {
  constexpr size_t kMostCandidates = 2000;  // The search is quadratic in them.
  const size_t stride = CeilDiv(bytes.size(), kMostCandidates);
  struct Cut {
    size_t position = 0;
    size_t bytes_before = 0;
    double finish = 0;
    size_t previous = 0;
  };
  std::vector<Cut> cuts(1);
  while (cuts.back().position < bytes.size()) {
    const auto added =
        bytes.subspan(cuts.back().position, std::min(stride, bytes.size() - cuts.back().position));
    Cut next{.position = cuts.back().position + added.size(),
             .bytes_before = std::reduce(added.begin(), added.end(), cuts.back().bytes_before),
             .finish = std::numeric_limits<double>::infinity()};
    for (size_t i = 0; i < cuts.size(); ++i) {
      const double finish = std::max(cuts[i].finish, arrivals[next.position - 1]) +
                            cost(next.bytes_before - cuts[i].bytes_before);
      if (finish < next.finish) std::tie(next.finish, next.previous) = std::pair(finish, i);
    }
    cuts.push_back(next);
  }
  std::vector<size_t> positions;
  for (size_t i = cuts.back().previous; i != 0; i = cuts[i].previous)
    positions.push_back(cuts[i].position);
  std::ranges::reverse(positions);
  return positions;
}

}  // namespace fusecomm
