#include <cmath>

#include "tests/support/model.h"
#include "tools/measure/scalar.h"

namespace fusecomm::test {
namespace {

TEST_CASE(
    "micro-batches add up, only the last communicates, and nothing produced earlier is lost") {
  RunRanks(GENERATE(from_range(EveryPlace(2))), [](Rank& self) {
    const Model model(self, {5, 5, 5, 5}, {.bucket_bytes = 20, .micro_batches = 2});
    const auto gradient = BufferOf(self, Floats(5, 8));
    const auto add = [&](size_t tensor) {
      EXPECT_OK(fusecomm_sync_add(model.sync(), tensor, gradient.get()));
    };
    for (const uint64_t step : {0, 1}) {
      Put(self, model.View(3), Floats(5, 99));
      add(0);
      add(1);
      EXPECT_ERROR(fusecomm_sync_add(model.sync(), 1, gradient.get()), FUSECOMM_INVALID_ARGUMENT,
                   "'t1'", "twice");
      EXPECT_ERROR(fusecomm_sync_finish(model.sync()), FUSECOMM_INVALID_ARGUMENT,
                   "micro-batch 1 of 2");
      EXPECT_OK(fusecomm_sync_next_micro_batch(model.sync()));
      EXPECT(fusecomm_sync_collectives(model.sync()) == 4 * step);
      add(0);
      if (self.rank == 1) add(2);
      model.Finish();
      for (const auto& [tensor, mean] : {std::pair(0, 8.0F), {1, 4}, {2, 2}, {3, 0}})
        EXPECT(model.Gradient(tensor) == Floats(5, mean));
      std::array<uint8_t, 4> unused{};
      EXPECT_OK(fusecomm_sync_unused(model.sync(), unused.data()));
      EXPECT(unused == std::array<uint8_t, 4>{0, 0, 0, 1});
    }
  });
}

TEST_CASE("the average may be over tokens, for one step") {
  RunRanks(GENERATE(from_range(EveryPlace(2))), [](Rank& self) {
    const Model model(self, {3}, {});
    EXPECT_OK(fusecomm_sync_set_token_count(model.sync(), self.rank == 0 ? 3 : 13));
    for (const float expected : {4.0F, 32.0F}) {
      model.Produce(0, 32);
      model.Finish();
      EXPECT(model.Gradient(0) == Floats(3, expected));
    }
  });
}

TEST_CASE("float32 buckets keep what bfloat16 would drop") {
  RunRanks(GENERATE(from_range(EveryPlace(2))), [](Rank& self) {
    const Model model(self, {21}, {.sum = 1, .micro_batches = 2, .accumulate_in_float32 = 1},
                      FUSECOMM_BFLOAT16);
    const auto large = BufferOf(self, std::vector<uint16_t>(21, 0x4480));  // 1024
    const auto one = BufferOf(self, std::vector<uint16_t>(21, 0x3f80));
    EXPECT_OK(fusecomm_sync_add(model.sync(), 0, large.get()));
    EXPECT_OK(fusecomm_sync_next_micro_batch(model.sync()));
    EXPECT_OK(fusecomm_sync_add(model.sync(), 0, one.get()));
    model.Finish();
    EXPECT(model.Gradient(0) == Floats(21, 2050));
  });
}

TEST_CASE("float32 may travel in 16 bits, rounded on the way in and out", "[short]") {
  const DType wire = GENERATE(DType::kBFloat16, DType::kFloat16);
  RunRanks(GENERATE(from_range(EveryPlace(2))), [wire](Rank& self) {
    const Model model(self, {1000, 9}, {.wire_dtype = static_cast<fusecomm_dtype>(wire)});
    for (const size_t tensor : {0, 1}) model.Produce(tensor, self.rank == 0 ? 0.1F : 0.7F);
    model.Finish();
    const auto mean = static_cast<float>(tools::RoundScalar(
        wire, (tools::RoundScalar(wire, 0.1F) + tools::RoundScalar(wire, 0.7F)) / 2));
    EXPECT(mean != 0.4F);
    EXPECT(model.Gradient(0) == Floats(1000, mean));
    EXPECT(model.Gradient(1) == Floats(9, mean));
  });
}

TEST_CASE("the norm and the non-finite flag cost one collective") {
  const int sharding = GENERATE(0, 2);
  RunRanks(GENERATE(from_range(EveryPlace(4))), [sharding](Rank& self) {
    const Model model(self, {700, 200}, {.bucket_bytes = 1024, .sharding = sharding});
    for (const float last : {2.0F, self.rank == 3 ? INFINITY : 2.0F}) {
      model.Produce(0, 2);
      model.Produce(1, last);
      model.Finish();
      const uint64_t before = cpp::Get(fusecomm_comm_get_counters, self.comm()).collectives;
      double norm = 0;
      int non_finite = -1;
      EXPECT_OK(fusecomm_sync_norm(model.sync(), &norm, &non_finite));
      EXPECT(cpp::Get(fusecomm_comm_get_counters, self.comm()).collectives == before + 1);
      const bool first_step = fusecomm_sync_collectives(model.sync()) < (sharding == 0 ? 3 : 5);
      if (first_step) EXPECT(norm == 60);
      EXPECT(non_finite == (first_step ? 0 : 1));
    }
  });
}

}  // namespace
}  // namespace fusecomm::test
