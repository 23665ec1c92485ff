// int8 between hosts.
#include <cfloat>
#include <cmath>
#include <random>

#include "tests/support/model.h"

namespace fusecomm::test {
namespace {

const std::vector<size_t> kCounts = {3, 130'001, 0, 128, 1025, 129, 1};
using Gradients = std::vector<Floats>;

// Tensors differ in size by powers of a thousand, so a block that spanned two would drown one.
Gradients RandomGradients(int rank, int step) {
  std::mt19937 random(rank * 100 + step);
  Gradients gradients;
  for (const size_t count : kCounts) {
    const float magnitude = std::pow(1000.0F, static_cast<float>(gradients.size() % 3) - 1);
    std::uniform_real_distribution<float> uniform(-magnitude, magnitude);
    std::ranges::generate(gradients.emplace_back(count), [&] { return uniform(random); });
  }
  return gradients;
}

Gradients Step(const Model& model, const Gradients& own) {
  for (size_t i = 0; i < own.size(); ++i)
    EXPECT_OK(fusecomm_sync_add(model.sync(), i, own[i].data()));
  model.Finish();
  Gradients results;
  for (size_t i = 0; i < own.size(); ++i) {
    const fusecomm_shard shard = cpp::Get(fusecomm_sync_shard, model.sync(), i);
    const auto* const data = static_cast<const float*>(shard.gradient);
    results.emplace_back(data, data + shard.count);
  }
  return results;
}

TEST_CASE("int8 is near the average, and the same bits on all ranks however it is bucketed",
          "[long]") {
  RunRanks(GENERATE("ab", "abc", "aabb", "abab", "aab", "abcb"), [](Rank& self) {
    const Model exact(self, kCounts, {});
    const Model plain(self, kCounts, {.wire_dtype = FUSECOMM_INT8});
    Model rebuilt(self, kCounts, {.bucket_bytes = 1, .wire_dtype = FUSECOMM_INT8});
    const Model bound(self, kCounts,
                      {.bucket_bytes = 5000, .bound = 1, .wire_dtype = FUSECOMM_INT8});
    const Model sharded(self, kCounts, {.wire_dtype = FUSECOMM_INT8, .sharding = self.size});
    Gradients homes = RandomGradients(0, 0);
    for (size_t i = 0; i < homes.size(); ++i)
      EXPECT_OK(fusecomm_sync_bind(bound.sync(), i, homes[i].data()));
    for (int step = 0; step < 3; ++step) {
      const Gradients own = RandomGradients(self.rank, step);
      const Gradients average = Step(exact, own);
      const Gradients result = Step(plain, own);
      EXPECT(result != average);
      EXPECT(Step(rebuilt, own) == result);
      EXPECT(Step(bound, own) == result);
      rebuilt.Rebuild(FUSECOMM_REBUILD_ORDER);
      const Gradients shards = Step(sharded, own);
      for (size_t i = 0; i < result.size(); ++i) {
        const size_t start = cpp::Get(fusecomm_sync_shard, sharded.sync(), i).start;
        EXPECT(std::equal(shards[i].begin(), shards[i].end(), result[i].data() + start));
        const float bound_on_error = std::pow(1000.0F, static_cast<float>(i % 3) - 1) * 2.1F / 127;
        EXPECT(std::ranges::equal(result[i], average[i], [&](float got, float wanted) {
          return std::abs(got - wanted) <= bound_on_error;
        }));
        Floats first = result[i];
        EXPECT_OK(fusecomm_broadcast(self.comm(), first.data(), first.data(), first.size(),
                                     FUSECOMM_FLOAT32, 0, nullptr, nullptr));
        EXPECT(first == result[i]);
      }
    }
  });
}

TEST_CASE("error feedback delivers what is too small for any one step") {
  const int no_feedback = GENERATE(0, 1);
  RunRanks(GENERATE("ab", "aabc"), [no_feedback](Rank& self) {
    constexpr int kSteps = 100;
    const Model model(self, {2}, {.wire_dtype = FUSECOMM_INT8, .no_error_feedback = no_feedback});
    float total = 0;
    for (int step = 0; step < kSteps; ++step) total += Step(model, {{1, 0.001F}})[0][1];
    if (no_feedback == 1) {
      EXPECT(total == 0);
    } else {
      EXPECT(std::abs(total - kSteps * 0.001F) < 1.0F / 127);
    }
  });
}

TEST_CASE("infinities and NaNs stay in their places, and no extreme step spoils the next") {
  RunRanks(GENERATE("ab", "abc", "aabb"), [](Rank& self) {
    const Model model(self, {5}, {.sum = 1, .wire_dtype = FUSECOMM_INT8});
    const auto from_last = [&](const Floats& values) {
      return Step(model, {self.rank == self.size - 1 ? values : Floats(5)})[0];
    };
    const Floats odd = from_last({NAN, INFINITY, -INFINITY, 2, 0});
    EXPECT(std::isnan(odd[0]));
    EXPECT(odd[1] == INFINITY);
    EXPECT(odd[2] == -INFINITY);
    EXPECT(std::abs(odd[3] - 2) < 0.02);
    EXPECT(odd[4] == 0);
    for (const float extreme : {FLT_MAX, 1e30F, 1e-38F, FLT_TRUE_MIN}) {
      const Floats result = from_last({extreme, -extreme / 3, 0, 0, 0});
      EXPECT(std::abs(result[0] - extreme) <= extreme / 50);
      EXPECT(from_last(Floats(5)) == Floats(5));
      for (const float value : from_last(Floats(5, 1))) EXPECT(std::abs(value - 1) < 0.3);
    }
  });
}

TEST_CASE("a sync with the saved residuals goes on with the same bits") {
  RunRanks(GENERATE("aab", "abc"), [](Rank& self) {
    const Model first(self, {3000}, {.wire_dtype = FUSECOMM_INT8});
    const Model resumed(self, {3000}, {.wire_dtype = FUSECOMM_INT8});
    const Model fresh(self, {3000}, {.wire_dtype = FUSECOMM_INT8});
    Floats own = RandomGradients(self.rank, 0)[1];
    own.resize(3000);
    Step(first, {own});
    Gradients saved(2, Floats(3000));
    EXPECT_OK(fusecomm_sync_get_residuals(first.sync(), 0, saved[0].data(), saved[1].data()));
    EXPECT_OK(fusecomm_sync_set_residuals(resumed.sync(), 0, saved[0].data(), saved[1].data()));
    const Gradients expected = Step(first, {own});
    EXPECT(Step(resumed, {own}) == expected);
    EXPECT(Step(fresh, {own}) != expected);
    saved[0][7] = NAN;
    EXPECT_ERROR(fusecomm_sync_set_residuals(fresh.sync(), 0, saved[0].data(), saved[1].data()),
                 FUSECOMM_INVALID_ARGUMENT, "'t0' is not finite");
  });
}

TEST_CASE("one host quantises nothing, and a GPU refuses int8") {
  RunRanks(GENERATE(from_range(EveryPlace(2))), [](Rank& self) {
    if (self.world.memory == FUSECOMM_DEVICE) {
      const fusecomm_tensor tensor{"w", 1};
      const fusecomm_sync_options options{
          .struct_size = sizeof(options), .memory = FUSECOMM_DEVICE, .wire_dtype = FUSECOMM_INT8};
      fusecomm_sync* sync = nullptr;
      return EXPECT_ERROR(fusecomm_sync_create(self.comm(), &tensor, 1, &options, &sync),
                          FUSECOMM_UNSUPPORTED, "int8", "device memory");
    }
    const Gradients own = RandomGradients(self.rank, 0);
    const Gradients exact = Step(Model(self, kCounts, {}), own);
    const bool same = Step(Model(self, kCounts, {.wire_dtype = FUSECOMM_INT8}), own) == exact;
    EXPECT(same == (cpp::Get(fusecomm_comm_get_info, self.comm()).hosts == 1));
  });
}

}  // namespace
}  // namespace fusecomm::test
