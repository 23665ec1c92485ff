#include <numeric>
#include <thread>

#include "comm/core/numbers.h"
#include "tests/support/model.h"
#include "tests/support/trial.h"

namespace fusecomm::test {
namespace {

TEST_CASE("the bits are the reference's for every bucket size, arrival order and kind of memory",
          "[long]") {
  const int ranks = GENERATE(2, 3, 4);
  const World world = EveryPlace(ranks, /*fixed_order=*/true)
                          .at(GENERATE_COPY(range<size_t>(0, EveryPlace(ranks, true).size())));
  RunRanks(world, [](Rank& self) {
    const Subject subject(self.comm(), self.world.memory);
    const std::vector<size_t> counts = {1, 90'001, 0, 768, 7, 5000, 33, 20'000};
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      const auto gradient = [&](int rank, size_t tensor) {
        return RandomElements(dtype, counts[tensor], rank * 100 + tensor);
      };
      std::vector<Bytes> expected;
      std::vector<std::shared_ptr<std::byte>> own_memory;
      for (size_t tensor = 0; tensor < counts.size(); ++tensor) {
        std::vector<Bytes> inputs(self.size);
        for (int rank = 0; rank < self.size; ++rank) inputs[rank] = gradient(rank, tensor);
        expected.push_back(ReferenceReduce(dtype, Op::kAvg, 1, inputs, subject.hosts));
        own_memory.push_back(BufferOf(self, inputs[0]));
      }
      for (const size_t bucket_bytes : {size_t{1}, 4 * kKiB, 100 * kKiB, 1024 * kMiB}) {
        for (const int bound : {0, 1}) {
          const Model model(self, counts, {.bucket_bytes = bucket_bytes, .bound = bound},
                            static_cast<fusecomm_dtype>(dtype));
          const auto home = [&](size_t tensor) {
            return bound != 0 ? own_memory[tensor].get() : model.View(tensor);
          };
          std::vector<size_t> order(counts.size());
          std::iota(order.begin(), order.end(), 0);
          std::ranges::shuffle(order, std::mt19937(self.rank + bucket_bytes));
          for (const size_t tensor : order) {
            if (bound != 0) EXPECT_OK(fusecomm_sync_bind(model.sync(), tensor, home(tensor)));
            Put(self, home(tensor), gradient(self.rank, tensor));
            EXPECT_OK(fusecomm_sync_mark_ready(model.sync(), tensor));
          }
          model.Finish();
          for (const size_t tensor : order)
            EXPECT(Fetch<std::byte>(self, home(tensor), expected[tensor].size()) ==
                   expected[tensor]);
          EXPECT(fusecomm_sync_collectives(model.sync()) == model.buckets());
          if (bucket_bytes == 1) EXPECT(model.buckets() == counts.size());
          if (bucket_bytes > kMiB) EXPECT(model.buckets() == 1);
        }
      }
    }
  });
}

TEST_CASE("a full bucket starts at once, in plan order, and has its own handle", "[short]") {
  RunRanks(GENERATE(from_range(EveryPlace(2))), [](Rank& self) {
    const Model model(self, {100, 100, 100, 100, 100}, {.bucket_bytes = 1024, .sum = 1});
    for (const size_t tensor : {2, 1, 4}) model.Produce(tensor, 1);
    EXPECT(!model.HasStarted(0));
    EXPECT(!model.HasStarted(1));
    model.Produce(3, 5);
    EXPECT(model.HasStarted(1));
    EXPECT(!model.HasStarted(2));
    EXPECT_OK(fusecomm_wait(cpp::Get(fusecomm_sync_bucket_request, model.sync(), 0)));
    EXPECT(model.Gradient(3) == Floats(100, 10));
    model.Produce(0, 1);
    model.Finish();
    const auto counters = cpp::Get(fusecomm_comm_get_counters, self.comm());
    EXPECT(counters.fused_collectives == 3);
    EXPECT(counters.fused_tensors == 5);
  });
}

TEST_CASE("callers may start the buckets themselves, in any one order") {
  RunRanks(GENERATE(from_range(EveryPlace(2))), [](Rank& self) {
    const Model model(self, {8, 8}, {.bucket_bytes = 32, .manual_start = 1});
    EXPECT_ERROR(fusecomm_sync_start_bucket(model.sync(), 1), FUSECOMM_INVALID_ARGUMENT, "'t0'");
    for (const size_t tensor : {0, 1})
      model.Produce(tensor, static_cast<float>(self.rank + tensor));
    EXPECT(!model.HasStarted(0));
    for (const size_t bucket : {1, 0}) EXPECT_OK(fusecomm_sync_start_bucket(model.sync(), bucket));
    model.Finish();
    EXPECT(model.Gradient(0) == Floats(8, 0.5));
    EXPECT(model.Gradient(1) == Floats(8, 1.5));
  });
}

TEST_CASE("equal buckets started in different orders are a mismatch") {
  RunRanks("aa", [](Rank& self) {
    const Model model(self, {8, 8}, {.bucket_bytes = 32, .manual_start = 1});
    for (const size_t tensor : {0, 1}) model.Produce(tensor, 1);
    EXPECT_OK(fusecomm_sync_start_bucket(model.sync(), self.rank));
    EXPECT_ERROR(fusecomm_sync_finish(model.sync()), FUSECOMM_MISMATCH, "bucket 0", "bucket 1");
  });
}

TEST_CASE("any thread may mark gradients") {
  RunRanks("aa", [](Rank& self) {
    const Model model(self, std::vector<size_t>(60, 50), {.bucket_bytes = 600, .sum = 1});
    for (int step = 0; step < 30; ++step) {
      std::vector<std::jthread> threads;
      for (const size_t first : {0, 1, 2}) {
        threads.emplace_back([&, first] {
          for (size_t tensor = first; tensor < 60; tensor += 3)
            model.Produce(59 - tensor, static_cast<float>(59 - tensor + step));
        });
      }
      threads.clear();
      model.Finish();
      for (size_t tensor = 0; tensor < 60; ++tensor)
        EXPECT(model.Gradient(tensor) == Floats(50, 2.0F * static_cast<float>(tensor + step)));
    }
  });
}

TEST_CASE("plans that differ name the first tensor that does, and the odd rank") {
  RunRanks(GENERATE(from_range(EveryPlace(3))), [](Rank& self) {
    const bool odd = self.rank == 1;
    const std::array<fusecomm_tensor, 3> tensors = {
        {{"a", 4}, {"b", odd ? 5U : 4U}, {"c", odd ? 3U : 4U}}};
    fusecomm_sync* sync = nullptr;
    fusecomm_sync_options options{.struct_size = sizeof(options), .memory = self.world.memory};
    EXPECT_ERROR(fusecomm_sync_create(self.comm(), tensors.data(), 3, &options, &sync),
                 FUSECOMM_MISMATCH, "rank 1 has 'b' (5 x float32)", "'b' (4 x float32)");
    EXPECT_ERROR(fusecomm_sync_create(self.comm(), tensors.data(), odd ? 1 : 2, &options, &sync),
                 FUSECOMM_MISMATCH, "rank 1 has no such tensor");
    options.bucket_bytes = odd ? 64 : 128;
    EXPECT_ERROR(fusecomm_sync_create(self.comm(), tensors.data(), 1, &options, &sync),
                 FUSECOMM_MISMATCH, "bucket size", "rank 1 has 64");
  });
}

TEST_CASE("a rebuilt plan follows the order of arrival on all ranks") {
  const fusecomm_rebuild how =
      GENERATE(as<fusecomm_rebuild>(), FUSECOMM_REBUILD_ORDER, FUSECOMM_REBUILD_TUNE);
  RunRanks(GENERATE(from_range(EveryPlace(2))), [how](Rank& self) {
    Model model(self, {8, 8, 8, 8}, {.bucket_bytes = 64});
    for (const bool rebuilt : {false, true}) {
      for (const size_t tensor : {0, 2, 1, 3}) {
        if (!rebuilt) SleepMs(60);
        model.Produce(tensor, static_cast<float>(self.rank + tensor));
      }
      model.Finish();
      EXPECT(model.Gradient(2) == Floats(8, 2.5));
      if (!rebuilt) model.Rebuild(how);
    }
    std::vector<size_t> order;
    for (size_t bucket = 0; bucket < model.buckets(); ++bucket) {
      const auto info = cpp::Get(fusecomm_plan_bucket, fusecomm_sync_plan(model.sync()), bucket);
      order.insert(order.end(), info.tensors, info.tensors + info.tensor_count);
    }
    EXPECT(order == std::vector<size_t>{0, 2, 1, 3});
  });
}

TEST_CASE("all ranks learn of a gradient that changed after one of them had marked it") {
  RunRanks("aa", [](Rank& self) {
    const Model model(self, {4, 4, 4}, {});
    EXPECT_ERROR(fusecomm_sync_mark_stale(model.sync(), 0), FUSECOMM_INVALID_ARGUMENT,
                 "not been marked");
    for (const bool is_late : {true, false}) {
      model.Produce(self.rank, 1);
      if (is_late && self.rank == 1) EXPECT_OK(fusecomm_sync_mark_stale(model.sync(), 1));
      model.Finish();
      std::array<uint8_t, 3> usage{};
      EXPECT_OK(fusecomm_sync_unused(model.sync(), usage.data()));
      EXPECT(usage == std::array<uint8_t, 3>{FUSECOMM_GRADIENT_USED,
                                             static_cast<uint8_t>(is_late ? FUSECOMM_GRADIENT_STALE
                                                                          : FUSECOMM_GRADIENT_USED),
                                             FUSECOMM_GRADIENT_UNUSED});
    }
  });
}

}  // namespace
}  // namespace fusecomm::test
