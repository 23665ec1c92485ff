#include <numeric>

#include "tests/support/model.h"
#include "tests/support/reference.h"

namespace fusecomm::test {
namespace {

Floats Ramp(size_t start, size_t count, float offset) {
  Floats values(count);
  std::iota(values.begin(), values.end(), static_cast<float>(start) + offset);
  return values;
}

// Each owner sets its parameters to their gradients; in the end every rank must have them all.
void ExpectShardedStep(Rank& self, const std::vector<size_t>& counts,
                       const fusecomm_sync_options& options) {
  const Model model(self, counts, options);
  const auto sum_of_ranks = static_cast<float>(self.size * (self.size - 1)) / 2;
  for (const float step : {0.0F, 1000.0F}) {
    for (size_t tensor = 0; tensor < counts.size(); ++tensor) {
      Put(self, model.View(tensor),
          self.rank == 0 ? Ramp(0, counts[tensor], step)
                         : Floats(counts[tensor], static_cast<float>(self.rank)));
      EXPECT_OK(fusecomm_sync_mark_ready(model.sync(), tensor));
    }
    model.Finish();
    for (size_t tensor = 0; tensor < counts.size(); ++tensor) {
      const auto shard = cpp::Get(fusecomm_sync_shard, model.sync(), tensor);
      if (options.whole_tensors != 0 && shard.count != 0) EXPECT(shard.count == counts[tensor]);
      const Floats gradient = Fetch(self, shard.gradient, shard.count);
      EXPECT(gradient == Ramp(shard.start, shard.count, step + sum_of_ranks));
      Put(self, shard.parameter, gradient);
    }
    EXPECT_OK(fusecomm_sync_gather_parameters(model.sync()));
    for (size_t tensor = 0; tensor < counts.size(); ++tensor) {
      size_t bucket = 0;
      EXPECT_OK(fusecomm_plan_locate(fusecomm_sync_plan(model.sync()), tensor, &bucket, nullptr));
      if (fusecomm_request* request =
              cpp::Get(fusecomm_sync_parameter_request, model.sync(), bucket))
        EXPECT_OK(fusecomm_wait(request));
      EXPECT(Fetch(self, cpp::Get(fusecomm_sync_parameter_view, model.sync(), tensor),
                   counts[tensor]) == Ramp(0, counts[tensor], step + sum_of_ranks));
    }
  }
}

TEST_CASE("tensors of 7 and 10 elements shard over 3 ranks", "[short]") {
  RunRanks(GENERATE(from_range(EveryPlace(3))),
           [](Rank& self) { ExpectShardedStep(self, {7, 10}, {.sum = 1, .sharding = 3}); });
}

TEST_CASE("slices and whole tensors work for every degree and bucket size") {
  RunRanks(GENERATE(from_range(EveryPlace(4))), [](Rank& self) {
    for (const int sharding : {1, 2, 4}) {
      for (const size_t bucket_bytes : {1, 3000, 1 << 20}) {
        for (const int whole : {0, 1}) {
          ExpectShardedStep(self, {1, 30'001, 0, 7, 500, 499, 64},
                            {.bucket_bytes = bucket_bytes,
                             .sum = 1,
                             .sharding = sharding,
                             .whole_tensors = whole});
        }
      }
    }
  });
}

TEST_CASE("small shards are fused again across replicas") {
  RunRanks("aaaa", [](Rank& self) {
    const Model model(self, std::vector<size_t>(8, 256), {.bucket_bytes = 1024, .sharding = 2});
    model.Finish();
    EXPECT(fusecomm_sync_collectives(model.sync()) == 8 + 4);
  });
}

TEST_CASE("a sharded average has the bits of the plain one") {
  RunRanks("aaaaaaaa", [](Rank& self) {
    constexpr size_t kCount = 10'001;
    const Model plain(self, {kCount}, {});
    const Model sharded(self, {kCount}, {.sharding = 2});
    for (const Model* model : {&plain, &sharded}) {
      Put(self, model->View(0), RandomElements(DType::kFloat32, kCount, self.rank));
      EXPECT_OK(fusecomm_sync_mark_ready(model->sync(), 0));
      model->Finish();
    }
    const auto shard = cpp::Get(fusecomm_sync_shard, sharded.sync(), 0);
    EXPECT(shard.count > 4990);
    EXPECT(Fetch(self, shard.gradient, shard.count) ==
           Fetch(self, static_cast<float*>(plain.View(0)) + shard.start, shard.count));
  });
}

}  // namespace
}  // namespace fusecomm::test
