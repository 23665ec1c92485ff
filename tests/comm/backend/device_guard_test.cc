// No stream gets past a failed call with a result that looks good.
#include <cmath>
#include <csignal>

#include "comm/os/clock.h"
#include "tests/support/gpus.h"
#include "tests/support/values.h"

namespace fusecomm::test {
namespace {

bool AreNan(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isnan(value); });
}

// A caller that only makes its stream wait, and then reads the result there.
Floats ResultOnStream(Rank& self, fusecomm_request* request, const void* data, size_t count) {
  fusecomm_stream_wait(request, nullptr);
  return Fetch(self, data, count);
}

struct Disagreement {
  const char* words;
  // Rank 1 is the odd one.
  fusecomm_status (*start)(fusecomm_comm* comm, float* data, bool odd, fusecomm_request** request);
};

const auto kDisagreements = std::to_array<Disagreement>({
    {"rank 1 has 99",
     [](auto* comm, auto* data, bool odd, auto** request) {
       return Sum(comm, data, odd ? 99 : 100, kOnDevice, request);
     }},
    // NCCL sees the same call on all ranks in the next three.
    {"rank 1 has avg",
     [](auto* comm, auto* data, bool odd, auto** request) {
       return fusecomm_all_reduce(comm, data, data, 100, FUSECOMM_FLOAT32,
                                  odd ? FUSECOMM_AVG : FUSECOMM_SUM, &kOnDevice, request);
     }},
    {"rank 1 has \"loss\"",
     [](auto* comm, auto* data, bool odd, auto** request) {
       fusecomm_call_options options = kOnDevice;
       options.label = odd ? "loss" : "norm";
       return Sum(comm, data, 100, options, request);
     }},
    {"rank 1 has int32",
     [](auto* comm, auto* data, bool odd, auto** request) {
       return fusecomm_all_gather(comm, data + 200, data, 33,
                                  odd ? FUSECOMM_INT32 : FUSECOMM_FLOAT32, &kOnDevice, request);
     }},
    {"rank 1 has reduce_scatter",
     [](auto* comm, auto* data, bool odd, auto** request) {
       return odd ? fusecomm_reduce_scatter(comm, data + 100, data, 100, FUSECOMM_FLOAT32,
                                            FUSECOMM_SUM, &kOnDevice, request)
                  : Sum(comm, data, 100, kOnDevice, request);
     }},
});

TEST_CASE("ranks that disagree get both values, and NaN on their streams", "[short]") {
  const Disagreement& disagreement = kDisagreements[VARIANTS(0, 1, 2, 3, 4)];
  const bool is_first = &disagreement == kDisagreements.data();
  const World world = OnGpus(VARIANTS("aab", "aaa"))
                          .With("DOUBLES_MISMATCH", is_first ? VARIANTS("garbage", "hang") : "");
  RunRanks(world, [&](Rank& self) {
    const auto memory = BufferOf(self, Floats(400, 1));
    auto* const data = reinterpret_cast<float*>(memory.get());
    EXPECT_OK(Sum(self.comm(), data, 100));
    fusecomm_request* request = nullptr;
    EXPECT_OK(disagreement.start(self.comm(), data, self.rank == 1, &request));
    EXPECT(AreNan(ResultOnStream(self, request, data, 99)));
    EXPECT_ERROR(fusecomm_wait(request), FUSECOMM_MISMATCH, disagreement.words, "rank 0");
  });
}

TEST_CASE("a call on the host does not pass for one on a device, and comparing is not counted") {
  RunRanks(OnGpus("aa"), [](Rank& self) {
    const auto data = BufferOf(self, Floats(100));
    const auto calls = [&] {
      return cpp::Get(fusecomm_comm_get_counters, self.comm()).collectives;
    };
    const uint64_t before = calls();
    EXPECT_OK(Sum(self.comm(), data.get(), 100));
    EXPECT(calls() == before + 1);
    Floats on_host(100);
    EXPECT_ERROR(self.rank == 0
                     ? Sum(self.comm(), data.get(), 100)
                     : Sum(self.comm(), on_host.data(), 100, {.struct_size = sizeof(kOnDevice)}),
                 FUSECOMM_MISMATCH, "rank 0 has device", "rank 1 has host");
  });
}

TEST_CASE("the counts of an uneven all-to-all are compared pair by pair") {
  RunRanks(OnGpus(GENERATE("aa", "ab")), [](Rank& self) {
    const auto data = BufferOf(self, Floats(40, 1));
    const std::array<size_t, 2> sent = {5, 5};
    const std::array<size_t, 2> received = {self.rank == 1 ? size_t{4} : 5, 5};
    const fusecomm_status status =
        fusecomm_alltoallv(self.comm(), data.get() + 80, sent.data(), data.get(), received.data(),
                           FUSECOMM_FLOAT32, &kOnDevice, nullptr);
    if (self.rank == 0) return self.AwaitSignals(1);
    EXPECT_ERROR(status, FUSECOMM_MISMATCH, "rank 0 sends 5", "expects 4");
    EXPECT(AreNan(Fetch(self, data.get(), 9)));
    self.Signal();
  });
}

TEST_CASE("a recv of another length or tag than its send is a mismatch", "[short]") {
  const int kind = VARIANTS(0, 1, 2);
  RunRanks(OnGpus("aa"), [kind](Rank& self) {
    const auto data = BufferOf(self, Floats(200));
    const size_t count = std::array{100, 99, 101}[kind];
    if (self.rank == 0) {
      for (int turn = 0; turn < 2; ++turn)
        fusecomm_send(self.comm(), data.get(), 100, FUSECOMM_FLOAT32, 1, 7, &kOnDevice, nullptr);
      return self.AwaitSignals(1);
    }
    EXPECT_OK(fusecomm_recv(self.comm(), data.get(), 100, FUSECOMM_FLOAT32, 0, 7, nullptr,
                            &kOnDevice, nullptr));
    fusecomm_request* request = nullptr;
    EXPECT_OK(fusecomm_recv(self.comm(), data.get(), count, FUSECOMM_FLOAT32, 0, kind == 0 ? 8 : 7,
                            nullptr, &kOnDevice, &request));
    EXPECT(AreNan(ResultOnStream(self, request, data.get(), count)));
    EXPECT_ERROR(fusecomm_wait(request), FUSECOMM_MISMATCH,
                 kind == 0 ? "sends tag 7" : "rank 0 sends 400 bytes",
                 kind == 0 ? "has tag 8" : std::to_string(4 * count));
    self.Signal();
  });
}

TEST_CASE("comparing goes on while the caller keeps all other threads out of CUDA", "[short]") {
  RunRanks(OnGpus("ab").With("DOUBLES_FREE_LOCKS", "1"), [](Rank& self) {
    const auto data = BufferOf(self, Floats(1, 1));
    EXPECT_OK(Sum(self.comm(), data.get(), 1));
    const cuda::Gpu::Scope scope(GpuOf(self));
    void* spare = nullptr;
    EXPECT(GpuOf(self).driver().cuMemAlloc_v2(&spare, 1) == 0);
    SleepMs(300 * self.rank);
    fusecomm_request* request = nullptr;
    EXPECT_OK(Sum(self.comm(), data.get(), 1, kOnDevice, &request));
    EXPECT(GpuOf(self).driver().cuMemFree_v2(spare) == 0);
    EXPECT_OK(fusecomm_wait(request));
    EXPECT(Fetch(self, data.get(), 1) == Floats{4});
  });
}

TEST_CASE("after a failure, outputs of any alignment are NaN, and all else is as it was") {
  RunRanks(OnGpus("aa"), [](Rank& self) {
    constexpr size_t kFloats = 20'000;
    const auto memory = BufferOf(self, Floats(kFloats));
    EXPECT_OK(Sum(self.comm(), memory.get(), 1));
    self.Meet();
    fusecomm_comm_abort(self.comm(), "on purpose");
    std::mt19937 random(1);
    for (int trial = 0; trial < 200; ++trial) {
      Put(self, memory.get(), Floats(kFloats, 1));
      const size_t start = random() % 9;
      const size_t count = 1 + random() % (trial % 2 == 0 ? 9 : 5000);
      float* const out = reinterpret_cast<float*>(memory.get()) + start;
      size_t first = 0;
      size_t spoiled = count;
      fusecomm_status status = FUSECOMM_OK;
      if (trial % 3 == 0) {
        status = Sum(self.comm(), out, count);
      } else if (trial % 3 == 1) {
        status = fusecomm_broadcast(self.comm(), out, out, count, FUSECOMM_FLOAT32, 0, &kOnDevice,
                                    nullptr);
        spoiled *= self.rank;
      } else {
        status = fusecomm_all_gather(self.comm(), out + self.rank * count, out, count,
                                     FUSECOMM_FLOAT32, &kOnDevice, nullptr);
        first = (1 - self.rank) * count;
      }
      EXPECT(status == FUSECOMM_ABORTED);
      const Floats all = Fetch(self, memory.get(), kFloats);
      EXPECT(AreNan(std::span(all).subspan(start + first, spoiled)));
      EXPECT(std::cmp_equal(std::ranges::count(all, 1), kFloats - spoiled));
    }
  });
}

TEST_CASE("a death fills every bound gradient with NaN") {
  World world = OnGpus("aa");
  world.may_die = 1;
  const size_t count = GENERATE(3, 1100);
  RunRanks(world, [count](Rank& self) {
    const auto memory = BufferOf(self, Floats(2 * count, 1));
    const std::vector<fusecomm_tensor> tensors(count, {.count = 1});
    const fusecomm_sync_options options{
        .struct_size = sizeof(options), .bound = 1, .memory = FUSECOMM_DEVICE};
    const cpp::Sync sync =
        cpp::Create(fusecomm_sync_create, self.comm(), tensors.data(), count, &options);
    for (int step = 0; step < 2; ++step) {
      self.Meet();
      if (step == 1 && self.rank == 1) raise(SIGKILL);
      for (size_t i = 0; i < count; ++i) {
        EXPECT_OK(fusecomm_sync_bind(sync.get(), i, memory.get() + 2 * i * sizeof(float)));
        EXPECT_OK(fusecomm_sync_mark_ready(sync.get(), i));
      }
      fusecomm_sync_finish(sync.get());
      const Floats all = Fetch(self, memory.get(), 2 * count);
      for (size_t i = 0; i < all.size(); ++i) {
        if (step == 1 && i % 2 == 0) {
          EXPECT(std::isnan(all[i]));
        } else {
          EXPECT(all[i] == 1);
        }
      }
    }
  });
}

TEST_CASE("a death ends a graph's replay, with NaN and the rank's number", "[short]") {
  World world = OnGpus(VARIANTS("abc", "aaa"));
  world.may_die = 1;
  world.patience_seconds = 40;
  RunRanks(world, [](Rank& self) {
    const auto data = BufferOf(self, Floats(100, 1));
    EXPECT_OK(Sum(self.comm(), data.get(), 100));
    const cuda::Gpu& gpu = GpuOf(self);
    const cuda::Gpu::Scope scope(gpu);
    fusecomm_call_options options = kOnDevice;
    options.stream = NewStream(gpu);
    const Graph graph(options.stream,
                      [&] { EXPECT_OK(Sum(self.comm(), data.get(), 100, options)); });
    const auto replay = [&] {
      Put(self, data.get(), Floats(100, 1));
      graph.Replay();
      EXPECT(gpu.driver().cuStreamSynchronize(options.stream) == 0);
      return Fetch(self, data.get(), 100);
    };
    EXPECT(replay() == Floats(100, 3));
    self.Meet();
    if (self.rank == 1) raise(SIGKILL);
    // A rank that merely ends after its last replay is no failure.
    SleepMs(700);
    EXPECT_OK(fusecomm_gpu_check(gpu.ordinal(), nullptr));
    self.Signal(1);
    self.AwaitSignals(2, 1);
    for (int turn = 0; turn < 2; ++turn) EXPECT(AreNan(replay()));
    EXPECT_ERROR(fusecomm_gpu_check(gpu.ordinal(), nullptr), FUSECOMM_PEER_LOST, "rank 1",
                 "in a graph");
  });
}

}  // namespace
}  // namespace fusecomm::test
