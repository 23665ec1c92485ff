#include <cmath>
#include <limits>
#include <random>

#include "comm/core/dtype.h"
#include "tests/support/model.h"

namespace fusecomm::test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
const std::vector<size_t> kCounts = {3, 200'001, 0, 1, 70'000, 17, 150'000};

struct Spoiled {
  int rank;
  size_t tensor;
  size_t element;
  float value;
};

// A step whose gradients are ones, except for `spoiled`.
fusecomm_non_finite Step(const Rank& self, const Model& model,
                         const std::vector<Spoiled>& spoiled) {
  for (size_t tensor = 0; tensor < kCounts.size(); ++tensor) {
    Floats values(kCounts[tensor], 1);
    for (const Spoiled& each : spoiled) {
      if (each.rank == self.rank && each.tensor == tensor) values[each.element] = each.value;
    }
    Put(self, model.View(tensor), values);
    EXPECT_OK(fusecomm_sync_mark_ready(model.sync(), tensor));
  }
  model.Finish();
  return cpp::Get(fusecomm_sync_non_finite, model.sync());
}

std::vector<fusecomm_sync_options> EveryWayToSum(int ranks) {
  std::vector<fusecomm_sync_options> ways = {
      {},
      {.bucket_bytes = 1},
      {.wire_dtype = FUSECOMM_BFLOAT16},
      {.wire_dtype = FUSECOMM_FLOAT16, .sharding = ranks},
      {.sharding = ranks % 2 == 0 ? 2 : ranks, .whole_tensors = 1}};
  for (fusecomm_sync_options& options : ways) options.find_non_finite = options.sum = 1;
  return ways;
}

TEST_CASE("the rank and the tensor that bring a NaN or an infinity are named, and nothing fails",
          "[long]") {
  const int ranks = GENERATE(1, 2, 3, 4);
  const World world =
      EveryPlace(ranks).at(GENERATE_COPY(range<size_t>(0, EveryPlace(ranks).size())));
  RunRanks(world, [](Rank& self) {
    std::mt19937 random(self.size);
    for (const fusecomm_sync_options& options : EveryWayToSum(self.size)) {
      const Model model(self, kCounts, options);
      for (const size_t tensor : {0, 1, 3, 4, 5, 6}) {
        const size_t element =
            std::array{size_t{0}, kCounts[tensor] - 1, random() % kCounts[tensor]}[random() % 3];
        const Spoiled spoiled{static_cast<int>(random() % self.size), tensor, element,
                              std::array{std::nanf(""), kInfinity, -kInfinity}[random() % 3]};
        const fusecomm_non_finite report = Step(self, model, {spoiled});
        EXPECT(report.found == 1);
        EXPECT(report.rank == spoiled.rank);
        EXPECT(report.tensor == tensor);
        if (options.sharding != 0) continue;
        Floats result = model.Gradient(tensor);
        EXPECT(!std::isfinite(std::exchange(result[element], static_cast<float>(self.size))));
        EXPECT(result == Floats(kCounts[tensor], static_cast<float>(self.size)));
      }
      EXPECT(Step(self, model, {}).found == 0);
    }
  });
}

TEST_CASE("an overflow is nobody's fault, and does not hide those who are at fault", "[long]") {
  RunRanks(GENERATE(from_range(EveryPlace(4))), [](Rank& self) {
    for (const fusecomm_sync_options& options : EveryWayToSum(self.size)) {
      const Model model(self, kCounts, options);
      const float large = options.wire_dtype == FUSECOMM_FLOAT16 ? 6e4F : 3e38F;
      fusecomm_non_finite report = Step(self, model, {{0, 4, 9, large}, {3, 4, 9, large}});
      EXPECT(report.found == 1);
      EXPECT(report.rank == -1);
      EXPECT(report.tensor == 4);
      EXPECT(
          std::string(report.message).starts_with("the sum of the gradients of 't4' overflowed"));

      report = Step(self, model,
                    {{0, 6, 0, large},
                     {1, 6, 0, large},
                     {3, 6, 1, kInfinity},
                     {2, 6, 1, -kInfinity},
                     {2, 1, 5, kInfinity}});
      EXPECT(report.rank == 2);
      EXPECT(report.tensor == 6);
      EXPECT(std::string(report.message).starts_with("rank 2's gradient of 't6'"));
      EXPECT(std::string(report.message).ends_with("of rank 3"));
    }
  });
}

TEST_CASE("gradients of every float type are watched, as soon as the variable is set") {
  const DType dtype = GENERATE(DType::kFloat64, DType::kFloat16, DType::kBFloat16);
  RunRanks(World(GENERATE("aa", "aab")).With("FUSECOMM_FIND_NON_FINITE", "1"), [dtype](Rank& self) {
    const Model model(self, {200'000, 200'001}, {}, static_cast<fusecomm_dtype>(dtype));
    EXPECT_OK(fusecomm_sync_zero(model.sync()));
    if (self.rank == 1)
      std::memset(static_cast<char*>(model.View(1)) + 200'000 * ElementBytes(dtype), 0xff,
                  ElementBytes(dtype));
    for (const size_t tensor : {0, 1}) EXPECT_OK(fusecomm_sync_mark_ready(model.sync(), tensor));
    model.Finish();
    const auto report = cpp::Get(fusecomm_sync_non_finite, model.sync());
    EXPECT(report.found == 1);
    EXPECT(report.rank == 1);
    EXPECT(report.tensor == 1);
  });
}

TEST_CASE("without the option there is no report") {
  RunRanks("a", [](Rank& self) {
    fusecomm_non_finite report{.struct_size = sizeof(report)};
    EXPECT_ERROR(fusecomm_sync_non_finite(Model(self, {1}, {}).sync(), &report),
                 FUSECOMM_INVALID_ARGUMENT, "find_non_finite");
  });
}

TEST_CASE("with int8, and with several levels of hosts, the culprit and an overflow are found too",
          "[long]") {
  RunRanks(GENERATE("ab", "aabc", "abcdefghij"), [](Rank& self) {
    for (fusecomm_sync_options options :
         std::vector<fusecomm_sync_options>{{.wire_dtype = FUSECOMM_FLOAT16},
                                            {.wire_dtype = FUSECOMM_INT8},
                                            {.wire_dtype = FUSECOMM_INT8, .sharding = 2}}) {
      options.find_non_finite = options.sum = 1;
      const Model model(self, kCounts, options);
      const int last = self.size - 1;
      fusecomm_non_finite report = Step(self, model, {{last, 6, 77, kInfinity}});
      EXPECT(report.found == 1);
      EXPECT(report.rank == last);
      EXPECT(report.tensor == 6);
      const float large = options.wire_dtype == FUSECOMM_FLOAT16 ? 6e4F : 3e38F;
      report = Step(self, model, {{0, 4, 9, large}, {last, 4, 9, large}});
      EXPECT(report.found == 1);
      EXPECT(report.rank == -1);
      EXPECT(report.tensor == 4);
    }
  });
}

}  // namespace
}  // namespace fusecomm::test
