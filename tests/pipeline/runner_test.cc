#include <cmath>
#include <numeric>

#include "tests/support/gpus.h"
#include "tests/support/values.h"

namespace fusecomm::test {
namespace {

// Part p adds its weight, p + 1, to every element and flips the sign. The loss is half the sum of
// the squares. All values are small whole numbers, so the gradients are known exactly.
struct Chain {
  static size_t Width(int micro_batch) { return micro_batch % 3 == 0 ? 20'000 : 3 + micro_batch; }

  static std::string DescriptionOf(int micro_batch) {
    return std::string().append(micro_batch == 1 ? 40'000 : micro_batch, 'x');
  }

  float Output(int micro_batch, int through_part) const {
    auto value = static_cast<float>(micro_batch + replica);
    for (int part = 0; part <= through_part; ++part)
      value = -(value + static_cast<float>(part + 1));
    return value;
  }

  static int Forward(void* context, fusecomm_turn* turn) {
    Chain& chain = *static_cast<Chain*>(context);
    const size_t width = Width(turn->micro_batch);
    // As cudaFree does, or a kernel's first launch.
    if (chain.self.world.memory == FUSECOMM_DEVICE) {
      const cuda::Gpu::Scope scope(GpuOf(chain.self));
      GpuOf(chain.self).driver().cuCtxSynchronize();
    }
    Floats values = turn->input != nullptr ? Fetch(chain.self, turn->input, width)
                                           : Floats(width, chain.Output(turn->micro_batch, -1));
    for (float& value : values) value = -(value + static_cast<float>(turn->part + 1));
    if (turn->part + 1 < chain.parts) chain.Send(turn, values);
    if (turn->part > 0) chain.ExpectDescribed(turn);
    turn->loss = values.back() * values.back() / 2;
    return chain.self.rank == chain.failing_rank && turn->micro_batch == 1 ? 7 : 0;
  }

  void Send(fusecomm_turn* turn, const Floats& values) {
    if (dynamic) EXPECT_OK(fusecomm_turn_allocate(turn, values.size() * sizeof(float)));
    EXPECT(fusecomm_turn_allocate(turn, 1) == FUSECOMM_INVALID_ARGUMENT);
    Put(self, turn->output, values);
    description = DescriptionOf(turn->micro_batch);
    turn->output_description = description.data();
    turn->output_description_bytes = description.size();
  }

  void ExpectDescribed(const fusecomm_turn* turn) const {
    EXPECT(turn->input_bytes == Width(turn->micro_batch) * sizeof(float));
    EXPECT(std::string_view(static_cast<const char*>(turn->input_description),
                            turn->input_description_bytes) ==
           (dynamic ? DescriptionOf(turn->micro_batch) : ""));
  }

  template <bool kInput, bool kWeights>
  static int Backward(void* context, fusecomm_turn* turn) {
    Chain& chain = *static_cast<Chain*>(context);
    const size_t width = Width(turn->micro_batch);
    if (turn->part > 0)
      EXPECT(Fetch(chain.self, turn->forward_input, width) ==
             Floats(width, chain.Output(turn->micro_batch, turn->part - 1)));
    Floats values = turn->input != nullptr
                        ? Fetch(chain.self, turn->input, width)
                        : Floats(width, chain.Output(turn->micro_batch, turn->part));
    for (float& value : values) value = -value;
    if (turn->input != nullptr) chain.ExpectDescribed(turn);
    if (kInput && turn->part > 0) chain.Send(turn, values);
    if (!kWeights) return 0;
    chain.gradients[turn->chunk] += values.back();
    return chain.syncs.empty() ? 0 : fusecomm_sync_add(chain.syncs[turn->chunk], 0, &values.back());
  }

  fusecomm_pipeline_work Work() {
    return {.struct_size = sizeof(fusecomm_pipeline_work),
            .context = this,
            .output_bytes = [](void*, int micro_batch,
                               int) { return Width(micro_batch) * sizeof(float); },
            .forward = Forward,
            .backward = splits ? Backward<true, false> : Backward<true, true>,
            .syncs = syncs.empty() ? nullptr : syncs.data(),
            .backward_weights = Backward<false, true>};
  }

  // Summed over the micro-batches.
  float ExpectedGradient(int part, int micro_batches) const {
    float sum = 0;
    for (int micro_batch = 0; micro_batch < micro_batches; ++micro_batch)
      sum += Output(micro_batch, parts - 1);
    return (parts - part) % 2 == 0 ? sum : -sum;
  }

  Rank& self;
  int replica = 0;
  int failing_rank = -1;
  std::array<float, 3> gradients{};
  std::vector<fusecomm_sync*> syncs;
  int parts = self.size;
  bool dynamic = false;
  bool splits = false;
  std::string description;
};

cpp::Handle<fusecomm_pipeline> PipelineOf(Rank& self, fusecomm_comm* comm,
                                          fusecomm_pipeline_options options) {
  options.struct_size = sizeof(options);
  options.memory = self.world.memory;
  return cpp::Create(fusecomm_pipeline_create, comm, &options);
}

void ExpectExactStep(Rank& self, const fusecomm_pipeline_options& options) {
  fusecomm_pipeline_options first = options;
  first.micro_batches = 2;
  const auto pipeline = PipelineOf(self, self.comm(), first);
  EXPECT_OK(fusecomm_pipeline_set_micro_batches(pipeline.get(), options.micro_batches));
  const int parts = self.size * options.chunks;
  Chain chain{.self = self,
              .parts = parts,
              .dynamic = options.dynamic_sizes != 0,
              .splits = options.schedule >= FUSECOMM_SCHEDULE_ZB_H1};
  const fusecomm_pipeline_work work = chain.Work();
  double loss = 0;
  for (int micro_batch = 0; micro_batch < options.micro_batches; ++micro_batch)
    loss += std::pow(chain.Output(micro_batch, parts - 1), 2) / 2;
  loss /= options.micro_batches;

  const double trained = cpp::Get(fusecomm_pipeline_train, pipeline.get(), &work);
  if (self.rank == 0 || self.rank == self.size - 1) {
    EXPECT(trained == loss);
  } else {
    EXPECT(std::isnan(trained));
  }
  EXPECT(cpp::Get(fusecomm_pipeline_evaluate, pipeline.get(), &work) == loss);
  for (int chunk = 0; chunk < options.chunks; ++chunk) {
    const bool upward = options.schedule == FUSECOMM_SCHEDULE_ZB_V && chunk == 1;
    const int part = upward ? parts - 1 - self.rank : chunk * self.size + self.rank;
    EXPECT(chain.gradients[chunk] == chain.ExpectedGradient(part, options.micro_batches));
  }
}

TEST_CASE("every schedule gives the exact gradients and loss in all four modes", "[short]") {
  const int stages = VARIANTS(3, 1, 2);
  RunRanks(
      EveryPlace(stages).at(GENERATE_COPY(range<size_t>(0, EveryPlace(stages).size()))),
      [](Rank& self) {
        for (int mode = 0; mode < 4; ++mode) {
          for (fusecomm_schedule schedule = 0; schedule <= FUSECOMM_SCHEDULE_ZB_V; ++schedule) {
            for (const auto& [micro_batches, chunks] : {std::pair(1, 1), {5, 1}, {6, 2}, {7, 3}}) {
              if (schedule == FUSECOMM_SCHEDULE_ZB_V && chunks == 3) continue;
              // Each schedule and each mode once.
              if (IsShort() && (mode != schedule % 4 || micro_batches != 6)) continue;
              ExpectExactStep(self, {.schedule = schedule,
                                     .micro_batches = micro_batches,
                                     .chunks = schedule == FUSECOMM_SCHEDULE_ZB_V ? 2 : chunks,
                                     .no_overlap = mode % 2,
                                     .batch = mode / 2,
                                     .dynamic_sizes = (mode + micro_batches + schedule) % 2});
            }
          }
        }
      });
}

TEST_CASE("replicas average each chunk's gradients, and tied weights are summed after that") {
  const fusecomm_schedule schedule =
      GENERATE(as<fusecomm_schedule>(), FUSECOMM_SCHEDULE_1F1B, FUSECOMM_SCHEDULE_ZB_H1);
  RunRanks(GENERATE(from_range(EveryBackend(4))), [schedule](Rank& self) {
    const fusecomm_grid_options degrees{.struct_size = sizeof(degrees), .pp = 2};
    const auto grid = cpp::Create(fusecomm_grid_create, self.comm(), &degrees);
    fusecomm_comm* const stages = fusecomm_grid_comm(grid.get(), FUSECOMM_AXIS_PP);
    fusecomm_comm* const replicas = fusecomm_grid_comm(grid.get(), FUSECOMM_AXIS_DP);
    const fusecomm_tensor weight{"weight", 1};
    const std::array syncs = {cpp::Create(fusecomm_sync_create, replicas, &weight, 1, nullptr),
                              cpp::Create(fusecomm_sync_create, replicas, &weight, 1, nullptr)};
    Chain chain{.self = self,
                .replica = fusecomm_comm_rank(replicas),
                .syncs = {syncs[0].get(), syncs[1].get()},
                .parts = 4,
                .splits = schedule == FUSECOMM_SCHEDULE_ZB_H1};
    const auto gradient = [&](int chunk) {
      return static_cast<float*>(cpp::Get(fusecomm_sync_view, chain.syncs[chunk], 0));
    };
    const auto mean = [&](int part) {
      return (Chain{.self = self, .parts = 4}.ExpectedGradient(part, 4) +
              Chain{.self = self, .replica = 1, .parts = 4}.ExpectedGradient(part, 4)) /
             8;
    };

    const int stage = fusecomm_comm_rank(stages);
    fusecomm_pipeline_work work = chain.Work();
    work.tied_gradient = gradient(stage);
    work.tied_count = 1;
    const auto pipeline = PipelineOf(
        self, stages, {.schedule = schedule, .micro_batches = 4, .chunks = 2, .tied = 1});
    for (const uint64_t steps : {1, 2}) {
      EXPECT_OK(fusecomm_pipeline_train(pipeline.get(), &work, nullptr));
      EXPECT(*gradient(stage) == mean(0) + mean(3));
      EXPECT(*gradient(1 - stage) == mean(2 - stage));
      EXPECT(fusecomm_sync_collectives(chain.syncs[0]) == steps);
    }
  });
}

TEST_CASE("a callback that fails ends the step on all ranks") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    Chain chain{.self = self, .failing_rank = 1};
    const fusecomm_pipeline_work work = chain.Work();
    const auto pipeline = PipelineOf(self, self.comm(), {.micro_batches = 4});
    self.Meet();
    EXPECT_ERROR(fusecomm_pipeline_train(pipeline.get(), &work, nullptr), FUSECOMM_ABORTED,
                 "micro-batch 1", self.rank == 1 ? "7" : "rank 1");
  });
}

TEST_CASE("ranks with different schedules are a mismatch") {
  RunRanks("aa", [](Rank& self) {
    const fusecomm_pipeline_options options{.struct_size = sizeof(options),
                                            .micro_batches = 4 + self.rank};
    fusecomm_pipeline* pipeline = nullptr;
    EXPECT_ERROR(fusecomm_pipeline_create(self.comm(), &options, &pipeline), FUSECOMM_MISMATCH,
                 "4 micro-batches", "5 micro-batches");
  });
}

TEST_CASE("two stages do not mix up the directions, in whatever order they list them") {
  const int batch = GENERATE(0, 1);
  RunRanks(GENERATE(from_range(EveryPlace(2))), [batch](Rank& self) {
    const fusecomm_pipeline_options options{
        .struct_size = sizeof(options), .batch = batch, .memory = self.world.memory};
    const auto exchange = cpp::Create(fusecomm_exchange_create, self.comm(), &options);
    const auto own = static_cast<float>(10 * self.rank);
    const auto data = BufferOf(self, Floats{own + 1, 0, own + 2, 0});
    std::array<fusecomm_transfer, 4> transfers{};
    for (int direction = 0; direction < 4; ++direction)
      transfers[self.rank == 0 ? direction : 3 - direction] = {direction,
                                                               data.get() + 4 * direction, 4};
    EXPECT_OK(fusecomm_exchange_post(exchange.get(), transfers.data(), 4, nullptr));
    EXPECT(Fetch(self, data.get(), 4) == Floats{own + 1, 11 - own, own + 2, 12 - own});
  });
}

TEST_CASE("in training the loss reaches the first rank without the ranks between") {
  RunRanks(GENERATE(from_range(EveryBackend(3))), [](Rank& self) {
    ExpectWorking(self.comm());
    if (self.rank == 1) return self.AwaitSignals(2);
    double loss = self.rank;
    EXPECT_OK(fusecomm_relay_loss(self.comm(), &loss, 0, nullptr));
    EXPECT(loss == 2);
    self.Signal();
  });
}

}  // namespace
}  // namespace fusecomm::test
