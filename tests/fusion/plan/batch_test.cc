#include <random>

#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

fusecomm_status Ask(fusecomm_batch_question question, fusecomm_batch_answer& answer) {
  question.struct_size = sizeof(question);
  answer.struct_size = sizeof(answer);
  return fusecomm_batch_solve(&question, &answer);
}

TEST_CASE("any two of the three give the third") {
  std::mt19937_64 random(3);
  for (int trial = 0; trial < 300; ++trial) {
    const auto draw = [&] { return static_cast<int64_t>(1 + random() % 64); };
    const int64_t dp = draw();
    const int64_t micro = draw();
    const int64_t steps = draw();
    const int64_t global = dp * micro * steps;
    fusecomm_batch_answer answer{};
    EXPECT_OK(Ask({.dp = dp,
                   .global_batch = trial % 3 == 0 ? 0 : global,
                   .micro_batch = trial % 3 == 1 ? 0 : micro,
                   .accumulation = trial % 3 == 2 ? 0 : steps},
                  answer));
    CHECK(std::tuple(answer.global_batch, answer.micro_batch, answer.accumulation) ==
          std::tuple(global, micro, steps));
  }
}

TEST_CASE("steps and iterations are told apart, and remainders are stated") {
  fusecomm_batch_answer answer{};
  EXPECT_OK(Ask({.world_size = 64,
                 .tp = 4,
                 .pp = 2,
                 .global_batch_tokens = 524'288,
                 .micro_batch = 4,
                 .sequence_length = 1024,
                 .dataset_samples = 10'000,
                 .epochs = 3},
                answer));
  CHECK(std::tuple(answer.dp, answer.global_batch, answer.accumulation) == std::tuple(8, 512, 16));
  CHECK(std::tuple(answer.steps_per_epoch, answer.iterations_per_epoch,
                   answer.samples_left_per_epoch) == std::tuple(19, 304, 272));
  CHECK(std::tuple(answer.steps, answer.iterations) == std::tuple(57, 912));
  EXPECT_OK(Ask({.dp = 2,
                 .global_batch = 8,
                 .accumulation = 2,
                 .sequence_length = 100,
                 .token_budget = 8'100},
                answer));
  CHECK(std::tuple(answer.steps, answer.iterations, answer.tokens_left) == std::tuple(10, 20, 100));
}

TEST_CASE(
    "what does not divide, contradicts itself or overflows is refused with the nearest that work") {
  fusecomm_batch_answer answer{};
  EXPECT_ERROR(Ask({.dp = 8, .global_batch = 200, .micro_batch = 4}, answer),
               FUSECOMM_INVALID_ARGUMENT, "global batch 200", "micro-batch 4", "dp 8", "192 or 224",
               "micro-batch 1 or 5");
  EXPECT_ERROR(Ask({.dp = 8, .global_batch = 256, .micro_batch = 4, .accumulation = 4}, answer),
               FUSECOMM_INVALID_ARGUMENT, "global batch 128", "accumulation 8", "micro-batch 8");
  EXPECT_ERROR(
      Ask({.dp = 4, .world_size = 16, .tp = 2, .global_batch = 8, .micro_batch = 1}, answer),
      FUSECOMM_INVALID_ARGUMENT, "dp is given as 4", "= 8");
  EXPECT_ERROR(Ask({.dp = INT64_MAX, .micro_batch = INT64_MAX, .accumulation = 2}, answer),
               FUSECOMM_INVALID_ARGUMENT, "over the limit");
  CHECK(Ask({.dp = 2, .global_batch = 8}, answer) == FUSECOMM_INVALID_ARGUMENT);
}

}  // namespace
}  // namespace fusecomm::test
