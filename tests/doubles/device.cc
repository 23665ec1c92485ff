#include "tests/doubles/device.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <set>
#include <utility>

namespace fusecomm::doubles {
namespace {

// No processor maps an address with this bit, so using a device pointer on the host crashes.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 55;
constexpr size_t kAlignment = 256;

std::mutex mutex;
auto& calls = *new std::map<std::string, long, std::less<>>;
auto& allocations = *new std::set<void*>;
auto& streams = *new std::list<CUstream_st>(1);

}  // namespace

void Misuse(const std::string& what) {
  std::fprintf(stderr, "GPU doubles: %s\n", what.c_str());
  std::abort();
}

std::unique_lock<std::mutex> Enter(const char* function) {
  std::unique_lock lock(mutex);
  ++calls[function];
  return lock;
}

void* Allocate(size_t bytes) {
  constexpr size_t kCapacity = size_t{16} << 30;
  void* data = nullptr;
  if (bytes > kCapacity || posix_memalign(&data, kAlignment, bytes) != 0) return nullptr;
  allocations.insert(data);
  std::memset(data, 0xcd, bytes);
  return static_cast<std::byte*>(data) + kDeviceBit;
}

void Free(void* device_pointer) {
  for (CUstream_st& stream : streams) RunUntil(&stream, stream.end());
  if (allocations.erase(Reach(device_pointer)) == 0) Misuse("freeing what is not allocated");
  std::free(Reach(device_pointer));
}

bool IsOnDevice(const void* pointer) {
  return (reinterpret_cast<uintptr_t>(pointer) & kDeviceBit) != 0;
}

std::byte* Reach(const void* device_pointer) {
  if (device_pointer == nullptr) return nullptr;
  if (!IsOnDevice(device_pointer)) Misuse("a host pointer was passed as device memory");
  return static_cast<std::byte*>(const_cast<void*>(device_pointer)) - kDeviceBit;
}

void Enqueue(CUstream stream, Step step) {
  CUstream_st::Of(stream)->pending.push_back(std::move(step));
}

bool RunUntil(CUstream stream, size_t steps) {
  if (!std::exchange(stream->running, true)) {
    for (; stream->done < steps && stream->pending.front()(); ++stream->done)
      stream->pending.pop_front();
    stream->running = false;
  }
  return stream->done >= steps;
}

void RunUrgentStreams() {
  for (CUstream_st& stream : streams) {
    if (stream.urgent) RunUntil(&stream, stream.end());
  }
}

extern "C" long fusecomm_doubles_calls(const char* function) {
  const std::scoped_lock lock(mutex);
  return calls[function];
}

}  // namespace fusecomm::doubles

CUstream CUstream_st::Of(CUstream stream) {
  return stream != nullptr ? stream : &fusecomm::doubles::streams.front();
}

CUstream CUstream_st::Create() { return &fusecomm::doubles::streams.emplace_back(); }
