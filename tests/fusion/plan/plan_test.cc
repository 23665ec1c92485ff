#include "fusion/plan/plan.h"

#include <random>

#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

using Members = std::vector<std::vector<size_t>>;

Plan PlanOf(const std::vector<size_t>& counts, const PlanPolicy& policy,
            const std::vector<DType>& dtypes = {DType::kFloat32}) {
  std::vector<Tensor> tensors;
  for (const size_t count : counts)
    tensors.push_back(
        {std::to_string(tensors.size()), count, dtypes[tensors.size() % dtypes.size()]});
  return Plan::Create(tensors, policy).value();
}

Members MembersOf(const Plan& plan) {
  Members members;
  for (const Bucket& bucket : plan.buckets()) members.push_back(bucket.tensors);
  return members;
}

TEST_CASE("three tensors of 400 bytes under a bound of 1,024 make two buckets") {
  CHECK(MembersOf(PlanOf({100, 100, 100}, {.bucket_bytes = 1024})) == Members{{2, 1}, {0}});
}

TEST_CASE("a tensor one element below the bound takes company, and one at or above it does not") {
  CHECK(MembersOf(PlanOf({1, 255, 1}, {.bucket_bytes = 1024})) == Members{{2, 1}, {0}});
  CHECK(MembersOf(PlanOf({1, 256, 1}, {.bucket_bytes = 1024})) == Members{{2}, {1}, {0}});
  CHECK(MembersOf(PlanOf({1, 257, 1}, {.bucket_bytes = 1024})) == Members{{2}, {1}, {0}});
  CHECK(MembersOf(PlanOf({GENERATE(size_t{255}, 256, 257)}, {.bucket_bytes = 1024})) ==
        Members{{0}});
}

TEST_CASE("alternating dtypes make one bucket each") {
  CHECK(MembersOf(PlanOf({4, 4, 4, 4}, {}, {DType::kFloat32, DType::kBFloat16})) ==
        Members{{3, 1}, {2, 0}});
}

TEST_CASE("the first bucket may be smaller") {
  CHECK(MembersOf(PlanOf({4, 4, 4, 4}, {.bucket_bytes = 48, .first_bucket_bytes = 16})) ==
        Members{{3}, {2, 1, 0}});
}

TEST_CASE("offsets go past 2^32") {
  const Plan plan = PlanOf({7, 3'000'000'000, 3'000'000'000}, {.bucket_bytes = size_t{1} << 40});
  CHECK(plan.PlacementOf(0).offset == 6'000'000'000);
  CHECK(plan.buckets().at(0).bytes() == 24'000'000'028);
}

TEST_CASE("random plans keep the bound, and give every element to one shard") {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    std::vector<size_t> counts(1 + random() % 30);
    for (size_t& count : counts) count = random() % (1 << random() % 10);
    const PlanPolicy policy{.bucket_bytes = 1 + random() % 2000,
                            .shards = static_cast<int>(1 + random() % 5),
                            .whole_tensors = random() % 2 == 0};
    const Plan plan = PlanOf(counts, policy, {DType::kFloat32, DType::kFloat16, DType::kFloat32});
    size_t placed = 0;
    for (const Bucket& bucket : plan.buckets()) {
      REQUIRE((bucket.bytes() <= policy.bucket_bytes || bucket.tensors.size() == 1));
      for (int shard = 0; shard < policy.shards && !policy.whole_tensors; ++shard) {
        REQUIRE(bucket.shard_counts[shard] == bucket.shard_counts[0]);
        REQUIRE(bucket.ShardStart(shard) * ElementBytes(bucket.dtype) % kShardAlignmentBytes == 0);
      }
      for (const size_t tensor : bucket.tensors)
        REQUIRE(plan.tensors()[tensor].dtype == bucket.dtype);
      placed += bucket.tensors.size();
    }
    REQUIRE(placed == counts.size());
    for (size_t tensor = 0; tensor < counts.size(); ++tensor) {
      size_t next = 0;
      for (int shard = 0; shard < policy.shards; ++shard) {
        const Plan::Slice slice = plan.SliceOf(tensor, shard);
        if (slice.count == 0) continue;
        REQUIRE(slice.start == std::exchange(next, next + slice.count));
        REQUIRE((!policy.whole_tensors || slice.count == counts[tensor]));
      }
      REQUIRE(next == counts[tensor]);
    }
  }
}

TEST_CASE("whole tensors are shared out evenly") {
  CHECK(PlanOf({9, 5, 4, 3, 3, 3}, {.shards = 3, .whole_tensors = true})
            .buckets()
            .at(0)
            .shard_counts == std::vector<size_t>{9, 8, 10});
}

TEST_CASE("bad tensor lists are refused by name") {
  const auto refusal = [](const std::vector<Tensor>& tensors) {
    return std::string(Plan::Create(tensors, {}).status().message());
  };
  CHECK(refusal({{"w", 1}, {"w", 2}}) == "two tensors are named 'w'");
  CHECK(refusal({{"w", SIZE_MAX}}).starts_with("tensor 'w' takes the total over the limit"));
  CHECK(refusal({}).starts_with("there are 0 tensors"));
}

}  // namespace
}  // namespace fusecomm::test
