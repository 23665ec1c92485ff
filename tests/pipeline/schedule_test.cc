#include <catch2/catch_approx.hpp>
#include <fstream>
#include <nlohmann/json.hpp>

#include "pipeline/checker.h"
#include "pipeline/simulator.h"
#include "tests/support/ranks.h"

namespace fusecomm::pipeline {
namespace {

constexpr auto kModes = std::to_array<Mode>({{true, false},
                                             {true, true},
                                             {false, false},
                                             {false, true},
                                             {true, false, true},
                                             {true, true, true},
                                             {true, false, true, true},
                                             {false, false, true},
                                             {false, true, true}});

TEST_CASE("schedules have Megatron-LM's order") {
  const auto configs = nlohmann::json::parse(std::ifstream("tests/data/schedules.json"))["configs"];
  REQUIRE(configs.size() > 3);
  for (const auto& config : configs) {
    const fusecomm_pipeline_options options{
        .struct_size = sizeof(options),
        .stages = config["pp"],
        .micro_batches = config["microbatches"],
        .chunks = config["chunks"],
        .contiguous = config["contiguous"].is_null() ? 0 : config["contiguous"].get<int>()};
    for (const auto& rank : config["ranks"]) {
      std::vector<fusecomm_step> steps(1000);
      steps.resize(cpp::Get(fusecomm_schedule_steps, &options, rank["rank"].get<int>(),
                            steps.data(), steps.size()));
      auto listed = nlohmann::json::array();
      for (const fusecomm_step& step : steps)
        listed.push_back({step.forward != 0 ? "F" : "B", step.micro_batch, step.chunk});
      CHECK(listed == rank["steps"]);
    }
  }
}

TEST_CASE(
    "every shape is proved free of deadlock in every mode, or refused with a shape that works") {
  const auto [order, forward_only] =
      GENERATE(table<Order, bool>({{Order::kOneForwardOneBackward, false},
                                   {Order::kAllForwardAllBackward, false},
                                   {Order::kOneForwardOneBackward, true},
                                   {Order::kZeroBubbleH1, false},
                                   {Order::kZeroBubbleV, false},
                                   {Order::kZeroBubbleV, true}}));
  for (int number = 0; number < 6 * 14 * 4; ++number) {
    Shape shape{order, 1 + number % 6, 1 + number / 6 % 14, 1 + number / 84, 0, forward_only};
    if (order == Order::kZeroBubbleV && shape.chunks != 2) continue;
    for (; shape.contiguous <= shape.micro_batches; ++shape.contiguous) {
      for (const Mode mode : kModes) {
        const absl::StatusOr<Program> program = Program::Create(shape, mode);
        const absl::Status status = program.ok() ? Check(*program) : program.status();
        if (status.ok()) continue;
        INFO(status.message());
        REQUIRE(!program.ok());
        REQUIRE(status.message().ends_with("works"));
        // Whatever Megatron-LM accepts works here too.
        REQUIRE(shape.contiguous > 0);
        const int rest = shape.micro_batches % shape.contiguous;
        REQUIRE((shape.contiguous < shape.stages || (rest > 0 && rest < shape.stages)));
      }
    }
  }
}

TEST_CASE("the checker finds a deadlock and a mix-up") {
  Program program =
      Program::Create({.stages = 2, .micro_batches = 4}, {.overlap = false, .batch = true}).value();
  REQUIRE(Check(program).ok());
  SECTION("both ranks send before they receive") {
    for (RankProgram& rank : program.ranks) {
      std::vector<Posting> apart;
      for (Posting& posting : rank.postings) {
        std::ranges::stable_partition(posting.ops, &P2pOp::is_send);
        for (const P2pOp& op : posting.ops) apart.push_back({posting.before, {op}});
      }
      rank.postings = apart;
    }
    CHECK(Check(program).message().find("would deadlock") != std::string::npos);
  }
  SECTION("a recv expects another micro-batch") {
    ++program.ranks[1].postings[0].ops[0].producer.micro_batch;
    CHECK(Check(program).message().find("another order") != std::string::npos);
  }
}

TEST_CASE("without transfer time the bubble is the textbook's") {
  const int stages = GENERATE(1, 2, 4, 8);
  const int chunks = GENERATE(1, 2, 3);
  const int micro_batches = stages * GENERATE(1, 2, 5);
  const Order order = GENERATE(Order::kOneForwardOneBackward, Order::kAllForwardAllBackward);
  const Summary summary =
      Summarise(Program::Create({order, stages, micro_batches, chunks}, {}).value(), {1, 2, 0})
          .value();
  CHECK(summary.bubble_fraction == Catch::Approx((stages - 1.0) / (chunks * micro_batches)));
  CHECK(summary.step == 3 * (micro_batches * chunks + stages - 1));
}

TEST_CASE("overlap hides the steady phase's transfers") {
  const auto idle = [](bool overlap) {
    return Summarise(
               Program::Create({.stages = 4, .micro_batches = 16, .chunks = 2, .contiguous = 8},
                               {overlap})
                   .value(),
               {4, 8, 2})
        ->steady_idle;
  };
  CHECK(idle(true) < 0.2 * idle(false));
}

TEST_CASE("with batching too, overlap shortens an interleaved step") {
  const Shape shape{
      .stages = GENERATE(2, 4, 8), .micro_batches = 32, .chunks = 2, .contiguous = 16};
  const auto exposed = [&](Mode mode) {
    return Summarise(Program::Create(shape, mode).value(), {8, 16, 4})->exposed;
  };
  CHECK(exposed({.overlap = true, .batch = true}) <
        0.5 * exposed({.overlap = false, .batch = true}));
}

TEST_CASE("the zero-bubble schedules idle as their paper says, and hold what 1F1B does") {
  const int stages = GENERATE(1, 2, 4, 7);
  const int micro_batches = 2 * stages + GENERATE(0, 1, 9);
  const auto summary = [&](Order order, int chunks, const Costs& costs) {
    return Summarise(Program::Create({order, stages, micro_batches, chunks}, {}).value(), costs)
        .value();
  };
  // F = 4, I = 5 and W = 3.
  const Summary h1 = summary(Order::kZeroBubbleH1, 1, {4, 8, 0, 3});
  CHECK(h1.step == 12 * micro_batches + (stages - 1) * (4 + 5 - 3));
  CHECK(h1.peak_activations == stages);
  const Summary v = summary(Order::kZeroBubbleV, 2, {1, 2, 0, 1});
  CHECK(v.step == 6 * micro_batches + stages - 1);
  CHECK(v.peak_activations == 2 * stages);
}

}  // namespace
}  // namespace fusecomm::pipeline
