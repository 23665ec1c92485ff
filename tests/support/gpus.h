// Worlds whose buffers are on GPUs: the doubles, or real ones if TEST_REAL_GPU is set.
#pragma once

#include <vector>

#include "comm/memory/cuda/gpu.h"
#include "tests/support/ranks.h"

// GENERATE, but only the first value in a short run.
#define VARIANTS(...) \
  std::array{         \
      __VA_ARGS__}[GENERATE(range<size_t>(0, IsShort() ? 1 : std::array{__VA_ARGS__}.size()))]

namespace fusecomm::test {

// TEST_SHORT is set. Real GPUs take seconds for each process and communicator, so on_gpu.sh runs
// only the tests that are tagged [short], in few variants.
bool IsShort();
bool HasRealGpu();

inline constexpr const char* kDoubles = "tests/doubles/libgpu_doubles.so";

// Both skip the test where that cannot be.
World OnGpus(World world);
World OnDoubles(World world);

// Every host back end, and GPUs: in their reproducible mode, and unless a test needs the
// `fixed_order`, in the default one. Without GPUs or doubles, that case is reported as skipped.
std::vector<World> EveryPlace(int ranks, bool fixed_order = false);

inline constexpr fusecomm_call_options kOnDevice{.struct_size = sizeof(kOnDevice),
                                                 .memory = FUSECOMM_DEVICE};

// An all-reduce of floats, in place.
fusecomm_status Sum(fusecomm_comm* comm, void* data, size_t count,
                    const fusecomm_call_options& options = kOnDevice,
                    fusecomm_request** request = nullptr);

cuda::Gpu& GpuOf(Rank& self);
cuda::Stream NewStream(const cuda::Gpu& gpu);

// A function of the driver in use, real or double, that the library itself has no need for.
void* DriverSymbol(const char* name);
template <typename Result = int, typename... Arguments>
Result CallDriver(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(DriverSymbol(name))(arguments...);
}

// Until `may_go`.
void HoldStream(cuda::Stream stream, std::atomic<bool>& may_go);

// A graph of what `body` puts on `stream`.
class Graph {
 public:
  Graph(cuda::Stream stream, const std::function<void()>& body);
  Graph(const Graph&) = delete;
  ~Graph();

  void Replay() const;

 private:
  cuda::Stream stream_;
  void* graph_ = nullptr;
  void* executable_ = nullptr;
};

// On the doubles: a kernel that runs until it returns true, and what it may do with a device
// pointer.
inline void LaunchKernel(cuda::Stream stream, const char* name,
                         const std::function<bool()>& kernel) {
  CallDriver<void>("fusecomm_doubles_launch", stream, name, &kernel);
}
void LaunchSlowKernel(cuda::Stream stream, int milliseconds);
inline float& Reach(const void* on_device) {
  return *CallDriver<float*>("fusecomm_doubles_reach", on_device);
}

// How often this process has called a function of the doubles.
long CallsOfDouble(const char* function);

}  // namespace fusecomm::test
