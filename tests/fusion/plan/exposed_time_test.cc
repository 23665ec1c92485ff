#include "fusion/plan/exposed_time.h"

#include <catch2/catch_approx.hpp>
#include <random>

#include "fusion/plan/prediction.h"
#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

TEST_CASE("the tuner's cuts are as good as the best of all") {
  constexpr size_t kTensors = 9;
  std::mt19937_64 random(2);
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<size_t> bytes(kTensors);
    std::vector<double> arrivals(kTensors);
    for (size_t i = 0; i < kTensors; ++i) {
      bytes[i] = 1 + random() % 100;
      arrivals[i] = (i == 0 ? 0 : arrivals[i - 1]) + static_cast<double>(random() % 150);
    }
    const auto latency = static_cast<double>(random() % 100);
    const auto cost = [latency](size_t size) { return latency + static_cast<double>(size); };
    // Bit i says whether a bucket ends after tensor i.
    const auto end_with = [&](unsigned ends) {
      double now = 0;
      size_t held = 0;
      for (size_t i = 0; i < kTensors; ++i) {
        held += bytes[i];
        if (i + 1 == kTensors || (ends >> i & 1) != 0)
          now = std::max(now, arrivals[i]) + cost(std::exchange(held, 0));
      }
      return now;
    };
    double best = end_with(0);
    for (unsigned ends = 1; ends < 1U << kTensors; ++ends) best = std::min(best, end_with(ends));
    unsigned chosen = 0;
    for (const size_t cut : BestCuts(bytes, arrivals, cost)) chosen |= 1U << (cut - 1);
    CHECK(end_with(chosen) == Catch::Approx(best));
  }
}

TEST_CASE("the cost models give the textbook times") {
  const Cluster cluster{.hosts = 8, .latency = 1, .bandwidth = 10};
  CHECK(AllReduceSeconds(Algorithm::kRing, cluster, 800) == 14 + 140);
  CHECK(AllReduceSeconds(Algorithm::kTree, cluster, 800) == 6 + 160);
  CHECK(AllReduceSeconds(Algorithm::kInNetwork, cluster, 800) == 1 + 80);
}

TEST_CASE("a long backward pass leaves only the last bucket exposed") {
  const Plan plan = Plan::Create({{"a", 25}, {"b", 25}, {"c", 25}}, {.bucket_bytes = 100}).value();
  const Cluster cluster{.latency = 1, .bandwidth = 100};
  CHECK(Predict(plan, Algorithm::kInNetwork, cluster, 0).exposed == 6);
  CHECK(Predict(plan, Algorithm::kInNetwork, cluster, 300).exposed == 2);
}

}  // namespace
}  // namespace fusecomm::test
