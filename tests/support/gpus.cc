#include "tests/support/gpus.h"

#include <dlfcn.h>

#include <filesystem>

namespace fusecomm::test {
namespace {

bool HasRealGpu() { return std::getenv("TEST_REAL_GPU") != nullptr; }

}  // namespace

World OnDoubles(World world) {
  if (!std::filesystem::exists(kDoubles)) SKIP("the GPU doubles need the CUDA toolkit and nccl.h");
  world.memory = FUSECOMM_DEVICE;
  return world.With("FUSECOMM_CUDA_LIBRARY", kDoubles).With("FUSECOMM_NCCL_LIBRARY", kDoubles);
}

World OnGpus(World world) {
  world.memory = FUSECOMM_DEVICE;
  return HasRealGpu() ? world.With("NCCL_SOCKET_IFNAME", "lo").With("NCCL_NET", "Socket")
                      : OnDoubles(world);
}

std::vector<World> EveryPlace(int ranks) {
  std::vector<World> worlds = HasRealGpu() ? std::vector<World>() : EveryBackend(ranks);
  if (HasRealGpu() || std::filesystem::exists(kDoubles)) {
    worlds.push_back(OnGpus({std::string(ranks, 'a'), {{"FUSECOMM_REPRODUCIBLE", "1"}}}));
  }
  return worlds;
}

long CallsOfDouble(const char* function) {
  static const auto calls = reinterpret_cast<long (*)(const char*)>(
      dlsym(dlopen(kDoubles, RTLD_NOW), "fusecomm_doubles_calls"));
  return calls(function);
}

}  // namespace fusecomm::test
