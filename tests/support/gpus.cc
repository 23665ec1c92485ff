#include "tests/support/gpus.h"

#include <dlfcn.h>

#include <filesystem>

#include "comm/os/clock.h"

namespace fusecomm::test {

constexpr const char* kNoDoubles = "the GPU doubles need the CUDA toolkit and nccl.h";

bool IsShort() { return std::getenv("TEST_SHORT") != nullptr; }
bool HasRealGpu() { return std::getenv("TEST_REAL_GPU") != nullptr; }

World OnDoubles(World world) {
  if (!std::filesystem::exists(kDoubles)) SKIP(kNoDoubles);
  world.memory = FUSECOMM_DEVICE;
  return world.With("FUSECOMM_CUDA_LIBRARY", kDoubles).With("FUSECOMM_NCCL_LIBRARY", kDoubles);
}

World OnGpus(World world) {
  world.memory = FUSECOMM_DEVICE;
  return HasRealGpu() ? world.With("NCCL_SOCKET_IFNAME", "lo").With("NCCL_NET", "Socket")
                      : OnDoubles(world);
}

std::vector<World> EveryPlace(int ranks, bool fixed_order) {
  std::vector<World> worlds = HasRealGpu() ? std::vector<World>() : EveryBackend(ranks);
  if (HasRealGpu() || std::filesystem::exists(kDoubles)) {
    if (fixed_order || !IsShort())
      worlds.push_back(OnGpus({std::string(ranks, 'a'), {{"FUSECOMM_REPRODUCIBLE", "1"}}}));
    if (!fixed_order) worlds.push_back(OnGpus({std::string(ranks, 'a'), {}}));
  } else {
    worlds.emplace_back(worlds.front()).why_skipped = kNoDoubles;
  }
  return worlds;
}

fusecomm_status Sum(fusecomm_comm* comm, void* data, size_t count,
                    const fusecomm_call_options& options, fusecomm_request** request) {
  return fusecomm_all_reduce(comm, data, data, count, FUSECOMM_FLOAT32, FUSECOMM_SUM, &options,
                             request);
}

cuda::Gpu& GpuOf(Rank& self) {
  return *cuda::Gpu::Get(cpp::Get(fusecomm_comm_get_info, self.comm()).gpu).value();
}

cuda::Stream NewStream(const cuda::Gpu& gpu) {
  const cuda::Gpu::Scope scope(gpu);
  cuda::Stream stream = nullptr;
  EXPECT(gpu.driver().cuStreamCreateWithPriority(&stream, cuda::kNonBlocking, 0) == 0);
  return stream;
}

void* DriverSymbol(const char* name) {
  static void* const library = dlopen(cuda::Driver::Get().value()->path.c_str(), RTLD_NOW);
  return dlsym(library, name);
}

void HoldStream(cuda::Stream stream, std::atomic<bool>& may_go) {
  if (DriverSymbol("fusecomm_doubles_launch") != nullptr)
    return LaunchKernel(stream, nullptr, [&may_go] { return may_go.load(); });
  void (*const wait)(void*) = [](void* flag) {
    while (!*static_cast<std::atomic<bool>*>(flag)) SleepMs(1);
  };
  EXPECT(CallDriver("cuLaunchHostFunc", stream, wait, &may_go) == 0);
}

Graph::Graph(cuda::Stream stream, const std::function<void()>& body) : stream_(stream) {
  EXPECT(CallDriver("cuStreamBeginCapture_v2", stream, 0) == 0);
  body();
  EXPECT(CallDriver("cuStreamEndCapture", stream, &graph_) == 0);
  EXPECT(CallDriver("cuGraphInstantiateWithFlags", &executable_, graph_, 0ULL) == 0);
}

Graph::~Graph() {
  CallDriver("cuGraphExecDestroy", executable_);
  CallDriver("cuGraphDestroy", graph_);
}

void Graph::Replay() const { EXPECT(CallDriver("cuGraphLaunch", executable_, stream_) == 0); }

void LaunchSlowKernel(cuda::Stream stream, int milliseconds) {
  LaunchKernel(stream, nullptr,
               [end = Now() + std::chrono::milliseconds(milliseconds)] { return Now() > end; });
}

long CallsOfDouble(const char* function) {
  return CallDriver<long>("fusecomm_doubles_calls", function);
}

}  // namespace fusecomm::test
