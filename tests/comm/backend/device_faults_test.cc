// Failures, destruction and freeing while kernels run.
#include <cmath>
#include <csignal>

#include "tests/support/gpus.h"
#include "tests/support/values.h"

namespace fusecomm::test {
namespace {

World LosingRank1(World world) {
  world.may_die = 1;
  world.patience_seconds = 40;
  return world.With("DOUBLES_DEAD_PEER", VARIANTS("hang", "error"));
}

void KillRank1(Rank& self) {
  self.Meet();
  if (self.rank == 1) raise(SIGKILL);
}

TEST_CASE(
    "a dead or absent rank is named, whether NCCL hangs, notices first or is still connecting",
    "[short]") {
  const bool dies = VARIANTS(true, false);
  const bool connected = GENERATE(true, false);
  RunRanks(LosingRank1(OnGpus({"aaa", {{"FUSECOMM_PROGRESS_THREAD", VARIANTS("1", "0")}}})),
           [=](Rank& self) {
             const auto data = BufferOf(self, Floats(100));
             if (connected) EXPECT_OK(Sum(self.comm(), data.get(), 100));
             dies ? KillRank1(self) : self.Meet();
             if (self.rank == 1) SleepMs(100'000);
             fusecomm_call_options options = kOnDevice;
             options.timeout_seconds = dies ? 0 : 0.5;
             EXPECT_ERROR(Sum(self.comm(), data.get(), 100, options),
                          dies ? FUSECOMM_PEER_LOST : FUSECOMM_TIMEOUT, "rank 1");
           });
}

TEST_CASE("all communicators of a GPU learn of a death, while the caller waits for that GPU") {
  RunRanks(LosingRank1(OnGpus("aaa")), [](Rank& self) {
    const cpp::Comm other = cpp::Create(fusecomm_comm_split, self.comm(), 0, 0, nullptr);
    const std::array comms = {other.get(), self.comm()};
    const auto data = BufferOf(self, Floats(100));
    for (fusecomm_comm* comm : comms) EXPECT_OK(Sum(comm, data.get(), 100));
    KillRank1(self);
    std::array<fusecomm_request*, 2> requests{};
    for (const int i : {0, 1}) EXPECT_OK(Sum(comms[i], data.get(), 100, kOnDevice, &requests[i]));
    const cuda::Gpu::Scope scope(GpuOf(self));
    GpuOf(self).driver().cuCtxSynchronize();
    for (fusecomm_request* request : requests)
      EXPECT_ERROR(fusecomm_wait(request), FUSECOMM_PEER_LOST, "rank 1");
  });
}

TEST_CASE(
    "a caller that is inside NCCL, connecting to a rank that has left, is let out before NCCL "
    "frees anything",
    "[short]") {
  RunRanks(OnGpus("aa").With("DOUBLES_NCCL_VERSION", VARIANTS("22809", "22105")), [](Rank& self) {
    const auto data = BufferOf(self, Floats(100));
    if (self.rank == 1) return;
    fusecomm_call_options options = kOnDevice;
    options.timeout_seconds = 2;
    EXPECT_ERROR(Sum(self.comm(), data.get(), 100, options), FUSECOMM_PEER_LOST,
                 "rank 1 has destroyed");
    SleepMs(500);
  });
}

TEST_CASE("a deadline names a rank that has left, also where calls are not compared") {
  RunRanks(OnGpus("aa").With("FUSECOMM_COMPARE_GPU_CALLS", "off"), [](Rank& self) {
    const auto data = BufferOf(self, Floats(100));
    EXPECT_OK(Sum(self.comm(), data.get(), 100));
    if (self.rank == 1) return;
    fusecomm_call_options options = kOnDevice;
    options.timeout_seconds = 1;
    EXPECT_ERROR(Sum(self.comm(), data.get(), 100, options), FUSECOMM_TIMEOUT,
                 "rank 1 has destroyed");
  });
}

TEST_CASE("a rank that exits early stays until its neighbours no longer need its NCCL", "[short]") {
  RunRanks(OnGpus("aabb").With("DOUBLES_PXN", "1"), [](Rank& self) {
    auto data = BufferOf(self, Floats(100, 1));
    EXPECT_OK(Sum(self.comm(), data.get(), 100));
    if (self.rank == 1) {
      data.reset();
      EXPECT_OK(self.Destroy());
      self.Signal();
      std::exit(0);
    }
    self.AwaitSignals(1);
    SleepMs(500);
    if (self.rank == 0)
      EXPECT_OK(
          fusecomm_send(self.comm(), data.get(), 100, FUSECOMM_FLOAT32, 3, 0, &kOnDevice, nullptr));
    if (self.rank == 3)
      EXPECT_OK(fusecomm_recv(self.comm(), data.get(), 100, FUSECOMM_FLOAT32, 0, 0, nullptr,
                              &kOnDevice, nullptr));
  });
}

TEST_CASE("a first send that holds the host says so at its deadline") {
  RunRanks(OnGpus("aa"), [](Rank& self) {
    const auto data = BufferOf(self, Floats(1));
    fusecomm_call_options options = kOnDevice;
    options.timeout_seconds = 0.5;
    fusecomm_request* request = nullptr;
    if (self.rank == 0)
      EXPECT_OK(
          fusecomm_send(self.comm(), data.get(), 1, FUSECOMM_FLOAT32, 1, 0, &options, &request));
    EXPECT_ERROR(fusecomm_barrier(self.comm(), nullptr, nullptr), FUSECOMM_TIMEOUT,
                 "the first send to a rank holds the host");
    fusecomm_request_release(request);
  });
}

TEST_CASE("a death frees a caller that a full launch queue has blocked") {
  RunRanks(LosingRank1(OnGpus("aa")), [](Rank& self) {
    const auto data = BufferOf(self, Floats(1));
    EXPECT_OK(Sum(self.comm(), data.get(), 1));
    KillRank1(self);
    std::vector<fusecomm_request*> requests(3000);
    for (fusecomm_request*& request : requests)
      EXPECT_OK(Sum(self.comm(), data.get(), 1, kOnDevice, &request));
    EXPECT_ERROR(fusecomm_wait_all(requests.data(), requests.size()), FUSECOMM_PEER_LOST, "rank 1");
  });
}

TEST_CASE("the failure flag keeps an optimizer's kernel from what an aborted bucket leaves") {
  RunRanks(LosingRank1(OnDoubles("aaa")), [](Rank& self) {
    const fusecomm_tensor tensor{"weight", 1};
    const fusecomm_sync_options options{.struct_size = sizeof(options), .memory = FUSECOMM_DEVICE};
    cpp::Comm comm = cpp::Create(fusecomm_comm_split, self.comm(), 0, 0, nullptr);
    cpp::Sync sync = cpp::Create(fusecomm_sync_create, comm.get(), &tensor, 1, &options);
    void* const gradient = cpp::Get(fusecomm_sync_view, sync.get(), 0);
    const auto weights = BufferOf(self, Floats(2));
    const int gpu = GpuOf(self).ordinal();
    const float* const failed = cpp::Get(fusecomm_gpu_check, gpu);
    const auto step = [&] {
      Put(self, gradient, Floats{1});
      EXPECT_OK(fusecomm_sync_mark_ready(sync.get(), 0));
      EXPECT_OK(fusecomm_sync_finish(sync.get()));
      LaunchKernel(nullptr, "optimizer", [&] {
        if (Reach(failed) == 0) Reach(weights.get()) -= Reach(gradient);
        Reach(weights.get() + sizeof(float)) -= Reach(gradient);
        return true;
      });
    };
    step();
    EXPECT(Fetch(self, weights.get(), 2) == Floats{-1, -1});
    if (self.rank != 1) step();
    KillRank1(self);
    const Floats gated_and_not = Fetch(self, weights.get(), 2);
    EXPECT(gated_and_not[0] == -1);
    EXPECT(std::isnan(gated_and_not[1]));
    EXPECT_ERROR(fusecomm_gpu_check(gpu, nullptr), FUSECOMM_PEER_LOST, "rank 1");
    sync.reset();
    comm.reset();
    while (fusecomm_gpu_check(gpu, nullptr) != FUSECOMM_OK) SleepMs(1);
    EXPECT(Reach(failed) == 0);
  });
}

TEST_CASE("destroying and freeing let work finish that is seconds behind the host") {
  const std::string_view ends = GENERATE("communicator", "sync", "memory");
  RunRanks(OnDoubles("aa"), [ends](Rank& self) {
    const fusecomm_tensor tensor{"weight", 4};
    const fusecomm_sync_options options{
        .struct_size = sizeof(options), .sum = 1, .bound = 1, .memory = FUSECOMM_DEVICE};
    cpp::Comm comm = cpp::Create(fusecomm_comm_split, self.comm(), 0, 0, nullptr);
    cpp::Sync sync = cpp::Create(fusecomm_sync_create, comm.get(), &tensor, 1, &options);
    const auto data = BufferOf(self, Floats(4, 1));
    const fusecomm_alloc_options on_device{.struct_size = sizeof(on_device),
                                           .memory = FUSECOMM_DEVICE};
    void* const zeros = cpp::Get(fusecomm_alloc, comm.get(), 16, &on_device);
    EXPECT_OK(fusecomm_sync_bind(sync.get(), 0, data.get()));
    EXPECT_OK(Sum(comm.get(), zeros, 4));

    LaunchSlowKernel(nullptr, 1500);
    EXPECT_OK(fusecomm_sync_mark_ready(sync.get(), 0));
    EXPECT_OK(fusecomm_sync_finish(sync.get()));
    fusecomm_request* request = nullptr;
    EXPECT_OK(Sum(comm.get(), zeros, 4, kOnDevice, &request));
    if (ends == "communicator") EXPECT_OK(fusecomm_comm_destroy(comm.release()));
    if (ends == "sync") EXPECT_OK(fusecomm_sync_destroy(sync.release()));
    if (ends == "memory") EXPECT_OK(fusecomm_free(comm.get(), zeros));
    EXPECT_OK(fusecomm_wait(request));
    EXPECT(Fetch(self, data.get(), 4) == Floats(4, 2));
  });
}

TEST_CASE("a free during a capture spoils no graph, and still waits for the kernels before it",
          "[short]") {
  RunRanks(OnGpus("aa"), [](Rank& self) {
    const auto data = BufferOf(self, Floats(2, 1));
    const fusecomm_alloc_options on_device{.struct_size = sizeof(on_device),
                                           .memory = FUSECOMM_DEVICE};
    void* const zeros = cpp::Get(fusecomm_alloc, self.comm(), 4, &on_device);
    cpp::Comm other = cpp::Create(fusecomm_comm_split, self.comm(), 0, 0, nullptr);
    EXPECT_OK(Sum(other.get(), data.get(), 1));
    const cuda::Gpu& gpu = GpuOf(self);
    const cuda::Gpu::Scope scope(gpu);
    const cuda::Stream late = NewStream(gpu);
    const cuda::Stream captured = NewStream(gpu);
    std::atomic<bool> may_go = false;
    HoldStream(late, may_go);
    gpu.driver().cuMemcpyAsync(data.get(), zeros, sizeof(float), late);

    const Graph graph(captured, [&] {
      EXPECT_OK(fusecomm_free(self.comm(), zeros));
      other.reset();
      gpu.driver().cuMemsetD8Async(data.get() + sizeof(float), 0, sizeof(float), captured);
      may_go = true;
    });
    graph.Replay();
    EXPECT(gpu.driver().cuCtxSynchronize() == 0);
    EXPECT(Fetch(self, data.get(), 2) == Floats{0, 0});
  });
}

TEST_CASE("bucket memory outlasts the caller's kernels, and freeing it waits for no peer") {
  RunRanks(OnDoubles({"aa", {{"NCCL_CUMEM_ENABLE", GENERATE("0", "1")}}}), [](Rank& self) {
    const auto data = BufferOf(self, Floats(1, 1));
    const fusecomm_alloc_options on_device{.struct_size = sizeof(on_device),
                                           .memory = FUSECOMM_DEVICE};
    void* const bucket = cpp::Get(fusecomm_alloc, self.comm(), 4, &on_device);
    EXPECT_OK(Sum(self.comm(), data.get(), 1));
    if (self.rank == 1) self.AwaitSignals(1);
    fusecomm_request* request = nullptr;
    EXPECT_OK(Sum(self.comm(), data.get(), 1, kOnDevice, &request));
    EXPECT_OK(fusecomm_stream_wait(request, nullptr));
    LaunchKernel(nullptr, nullptr, [&] { return (Reach(data.get()) += Reach(bucket) + 1) != 0; });
    EXPECT_OK(fusecomm_free(self.comm(), bucket));
    self.Signal();
    EXPECT_OK(fusecomm_wait(request));
    EXPECT(Fetch(self, data.get(), 1) == Floats{5});
    while (CallsOfDouble("ncclMemFree") == 0) SleepMs(1);
  });
}

}  // namespace
}  // namespace fusecomm::test
