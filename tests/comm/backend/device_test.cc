// Device memory through NCCL: on the doubles, or on real GPUs.
#include <thread>

#include "comm/core/numbers.h"
#include "tests/support/gpus.h"
#include "tests/support/trial.h"
#include "tests/support/values.h"

namespace fusecomm::test {
namespace {

TEST_CASE(
    "random collectives on a device match the reference, bit for bit in the reproducible mode",
    "[short]") {
  const bool reproducible = GENERATE(false, true);
  RunRanks(OnGpus({VARIANTS("aaa", "a", "aa", "aabbb"),
                   {{"FUSECOMM_REPRODUCIBLE", reproducible ? "1" : "0"}}}),
           [reproducible](Rank& self) {
             const Subject device(self.comm(), FUSECOMM_DEVICE, reproducible);
             const Subject host(self.comm());
             std::mt19937_64 random(self.size);
             for (int i = 0; i < (IsShort() ? 150 : 500) / self.size; ++i) {
               TrialSpec spec = TrialSpec::Random(random, self.size, 200 * kKiB);
               // NCCL rounds after every step, so only powers of two keep its results exact.
               if (!reproducible && spec.scale != 1) spec.scale = 0.25;
               if (!reproducible && spec.op == Op::kAvg && IsHalf(spec.dtype) && self.size > 2)
                 continue;
               Trial::Run(i % 10 == 0 ? host : device, spec);
             }
           });
}

TEST_CASE("the reproducible mode takes buffers larger than its scratch memory", "[long]") {
  RunRanks(OnGpus({"aa", {{"FUSECOMM_REPRODUCIBLE", "1"}}}), [](Rank& self) {
    Trial::Run(Subject(self.comm(), FUSECOMM_DEVICE),
               {.dtype = DType::kInt64, .count = 4'500'001, .in_place = true});
  });
}

TEST_CASE("a collective waits for the caller's stream, and another stream for it, without the host",
          "[short]") {
  RunRanks(OnGpus({"aa", {{"FUSECOMM_PROGRESS_THREAD", VARIANTS("1", "0")}}}), [](Rank& self) {
    constexpr size_t kCount = 1000;
    const auto source = BufferOf(self, Floats(kCount, 3));
    const auto data = BufferOf(self, Floats(kCount));
    EXPECT_OK(Sum(self.comm(), data.get(), kCount));
    const cuda::Gpu& gpu = GpuOf(self);
    const cuda::Gpu::Scope scope(gpu);
    const cuda::Stream consumer = NewStream(gpu);
    fusecomm_call_options options = kOnDevice;
    options.stream = NewStream(gpu);

    if (self.rank == 1) self.AwaitSignals(1);
    gpu.driver().cuMemcpyAsync(data.get(), source.get(), kCount * sizeof(float), options.stream);
    fusecomm_request* request = nullptr;
    EXPECT_OK(Sum(self.comm(), data.get(), kCount, options, &request));
    EXPECT_OK(fusecomm_stream_wait(request, consumer));
    self.Signal();
    Floats result(kCount);
    EXPECT(gpu.CopyNow(result.data(), data.get(), kCount * sizeof(float), consumer).ok());
    EXPECT(result == Floats(kCount, 6));
    EXPECT_OK(fusecomm_wait(request));
  });
}

TEST_CASE(
    "one launch packs a bucket of tensors of any alignment, and a steady step allocates nothing, "
    "never blocks and starts no thread") {
  const size_t count = GENERATE(30, 400);
  RunRanks(OnDoubles("aa"), [count](Rank& self) {
    const Floats ones(count * 1000, 1);
    const auto memory = BufferOf(self, ones);
    std::vector<fusecomm_tensor> tensors(count);
    for (size_t i = 0; i < count; ++i) tensors[i].count = i * i % 997;
    const fusecomm_sync_options options{.struct_size = sizeof(options),
                                        .bound = 1,
                                        .scale = 3,
                                        .memory = FUSECOMM_DEVICE,
                                        .wire_dtype = FUSECOMM_BFLOAT16};
    const cpp::Sync sync =
        cpp::Create(fusecomm_sync_create, self.comm(), tensors.data(), count, &options);
    const auto calls = [] {
      return std::array{CallsOfDouble("cuLaunchKernel"), CallsOfDouble("ncclAllReduce"),
                        CallsOfDouble("cuMemAlloc") + CallsOfDouble("ncclMemAlloc") +
                            CallsOfDouble("cuStreamSynchronize") +
                            CallsOfDouble("cuCtxSynchronize") + CallsOfDouble("a thread of NCCL")};
    };
    const std::array before = calls();
    Floats expected = ones;
    for (size_t i = 0; i < count; ++i) {
      const size_t start = i * 1000 + i % 4;
      std::fill_n(&expected[start], tensors[i].count, 3);
      EXPECT_OK(fusecomm_sync_bind(sync.get(), i, memory.get() + start * sizeof(float)));
      EXPECT_OK(fusecomm_sync_mark_ready(sync.get(), i));
    }
    EXPECT_OK(fusecomm_sync_finish(sync.get()));
    // Packing, unpacking and the guard.
    EXPECT(calls() == std::array{before[0] + 3, before[1] + 1, before[2]});
    EXPECT(Fetch(self, memory.get(), ones.size()) == expected);
    EXPECT(CallsOfDouble("ncclCommRegister") == CallsOfDouble("ncclMemAlloc"));
  });
}

TEST_CASE("calls that are captured in a graph run in each replay", "[short]") {
  const bool blocks = VARIANTS(false, true);
  RunRanks(OnGpus("aa"), [blocks](Rank& self) {
    const auto data = BufferOf(self, Floats(100, 1));
    EXPECT_OK(Sum(self.comm(), data.get(), 100));
    const cuda::Gpu::Scope scope(GpuOf(self));
    fusecomm_call_options options = kOnDevice;
    options.stream = NewStream(GpuOf(self));

    fusecomm_request* request = nullptr;
    const Graph graph(options.stream, [&] {
      EXPECT_OK(Sum(self.comm(), data.get(), 100, options, blocks ? nullptr : &request));
      if (!blocks) EXPECT_OK(fusecomm_stream_wait(request, options.stream));
    });
    if (!blocks) EXPECT_OK(fusecomm_wait(request));
    EXPECT(Fetch(self, data.get(), 100) == Floats(100, 2));

    for (int replay = 0; replay < 3; ++replay) graph.Replay();
    EXPECT_OK(Sum(self.comm(), data.get(), 100, options));
    EXPECT(Fetch(self, data.get(), 100) == Floats(100, 32));
  });
}

TEST_CASE("one thread may poll while another starts calls, in both of NCCL's modes") {
  RunRanks(OnGpus({"aa", {{"NCCL_COMM_BLOCKING", GENERATE("0", "1")}}}), [](Rank& self) {
    const auto data = BufferOf(self, Floats(1));
    std::vector<fusecomm_request*> requests(300);
    EXPECT_OK(Sum(self.comm(), data.get(), 1, kOnDevice, requests.data()));
    std::atomic<size_t> started = 1;
    std::jthread poller([&](const std::stop_token& stop) {
      for (int done = 0; !stop.stop_requested();) fusecomm_test(requests[started - 1], &done);
    });
    for (; started < requests.size(); ++started)
      EXPECT_OK(Sum(self.comm(), data.get(), 1, kOnDevice, &requests[started]));
    EXPECT_OK(fusecomm_wait_for(requests.back(), 100));
    poller.request_stop();
    poller.join();
    EXPECT_OK(fusecomm_wait_all(requests.data(), requests.size()));
  });
}

TEST_CASE("groups split off work on the parent's GPU") {
  RunRanks(OnGpus("aaaa"), [](Rank& self) {
    const cpp::Comm pair = cpp::Create(fusecomm_comm_split, self.comm(), self.rank % 2, 0, nullptr);
    Trial::Run(Subject(pair.get(), FUSECOMM_DEVICE, false), {.count = 1000});
    EXPECT(cpp::Get(fusecomm_comm_get_info, pair.get()).gpu == GpuOf(self).ordinal());
  });
}

TEST_CASE("what NCCL cannot do is refused by name, and harms nothing") {
  RunRanks(OnDoubles("aa"), [](Rank& self) {
    EXPECT(GpuOf(self).ordinal() == self.rank);
    const auto data = BufferOf(self, Floats(4, 1));
    EXPECT_ERROR(fusecomm_recv(self.comm(), data.get(), 4, FUSECOMM_FLOAT32, FUSECOMM_ANY_SOURCE, 0,
                               nullptr, &kOnDevice, nullptr),
                 FUSECOMM_UNSUPPORTED, "no recv from any source");
    const fusecomm_alloc_options on_device{.struct_size = sizeof(on_device),
                                           .memory = FUSECOMM_DEVICE};
    void* huge = nullptr;
    EXPECT_ERROR(fusecomm_alloc(self.comm(), size_t{1} << 40, &on_device, &huge),
                 FUSECOMM_OUT_OF_RESOURCES, "1 TiB");
    EXPECT_OK(Sum(self.comm(), data.get(), 4));
    EXPECT(Fetch(self, data.get(), 4) == Floats(4, 2));
  });
}

TEST_CASE("without a driver, or with an old NCCL, the error is clear and host memory works") {
  const bool has_driver = GENERATE(false, true);
  World world = has_driver ? OnDoubles("aa").With("DOUBLES_NCCL_VERSION", "21803")
                           : World("aa").With("FUSECOMM_CUDA_LIBRARY", "absent.so");
  world.memory = FUSECOMM_HOST;
  RunRanks(world, [has_driver](Rank& self) {
    EXPECT_ERROR(fusecomm_comm_open_gpu(self.comm(), -1), FUSECOMM_UNSUPPORTED,
                 has_driver ? "NCCL 2.18.3; install 2.19" : "no NVIDIA driver");
    ExpectWorking(self.comm());
  });
}

}  // namespace
}  // namespace fusecomm::test
