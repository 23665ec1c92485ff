#include "tests/doubles/device.h"

#include <nccl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <set>
#include <thread>
#include <utility>

namespace fusecomm::doubles {
namespace {

// No processor maps an address with this bit, so using a device pointer on the host crashes.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 55;
constexpr size_t kAlignment = 256;
constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS;

std::mutex mutex;
auto& calls = *new std::map<std::string, long, std::less<>>;
auto& mapped_bytes = *new std::map<void*, size_t>;  // Of every allocation; 0 if it is not mapped.
auto& streams = *new std::list<CUstream_st>(1);

}  // namespace

void Misuse(const std::string& what) {
  std::fprintf(stderr, "GPU doubles: %s\n", what.c_str());
  std::abort();
}

std::string_view Variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

int NcclVersion() {
  const std::string pretended(Variable("DOUBLES_NCCL_VERSION"));
  return pretended.empty() ? NCCL_VERSION_CODE : std::stoi(pretended);
}

std::unique_lock<std::mutex> Enter(const char* function) {
  std::unique_lock lock(mutex);
  ++calls[function];
  return lock;
}

void* Allocate(size_t bytes, bool mapped) {
  constexpr size_t kCapacity = size_t{16} << 30;
  if (bytes > kCapacity) return nullptr;
  void* data = nullptr;
  if (mapped) data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kPrivate, -1, 0);
  if (mapped ? data == MAP_FAILED : posix_memalign(&data, kAlignment, bytes) != 0) return nullptr;
  mapped_bytes[data] = mapped ? bytes : 0;
  std::memset(data, 0xcd, bytes);
  return DevicePointerOf(data);
}

void Free(void* device_pointer) {
  const auto allocation = mapped_bytes.extract(Reach(device_pointer));
  if (allocation.empty()) Misuse("freeing what is not allocated");
  if (allocation.mapped() == 0) return std::free(allocation.key());
  if (mmap(allocation.key(), allocation.mapped(), PROT_NONE, kPrivate | MAP_FIXED, -1, 0) ==
      MAP_FAILED)
    Misuse("cannot unmap");
}

bool IsOnDevice(const void* pointer) {
  return (reinterpret_cast<uintptr_t>(pointer) & kDeviceBit) != 0;
}

std::byte* Reach(const void* device_pointer) {
  if (device_pointer == nullptr) return nullptr;
  if (!IsOnDevice(device_pointer)) Misuse("a host pointer was passed as device memory");
  return static_cast<std::byte*>(const_cast<void*>(device_pointer)) - kDeviceBit;
}

void* DevicePointerOf(void* reached) { return static_cast<std::byte*>(reached) + kDeviceBit; }

void Enqueue(CUstream stream, Step step) {
  constexpr size_t kLongestQueue = 1024;
  stream = CUstream_st::Of(stream);
  if (stream->capture != nullptr) {
    ++stream->captured;
    return stream->capture->steps.push_back(std::move(step));
  }
  WaitUntil([stream] {
    return stream->pending.size() < kLongestQueue || RunUntil(stream, stream->done + 1);
  });
  stream->pending.push_back(std::move(step));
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

void WaitUntil(const std::function<bool()>& done) {
  constexpr int kTurnsBeforeSleeping = 200;
  for (int turn = 0; !done(); ++turn) {
    RunUrgentStreams();  // A peer may be waiting for one of them first.
    mutex.unlock();
    turn < kTurnsBeforeSleeping ? std::this_thread::yield()
                                : std::this_thread::sleep_for(std::chrono::microseconds(200));
    mutex.lock();
  }
}

void TakeTime(int milliseconds) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(milliseconds);
  if (Variable("DOUBLES_SLOW") == "1")
    WaitUntil([end] { return std::chrono::steady_clock::now() > end; });
}

void WaitForDevice() {
  std::map<CUstream, size_t> ends;
  for (CUstream_st& stream : streams) ends[&stream] = stream.end();
  WaitUntil([&] {
    std::erase_if(ends, [](const auto& end) { return RunUntil(end.first, end.second); });
    return ends.empty();
  });
}

extern "C" {

long fusecomm_doubles_calls(const char* function) {
  const std::scoped_lock lock(mutex);
  return calls[function];
}

// A test's own kernel. Loading one, at its first launch, waits for all that run ("Lazy Loading" in
// the CUDA programming guide).
void fusecomm_doubles_launch(CUstream stream, const char* name, const Step& step) {
  static auto& loaded = *new std::set<std::string>;
  const auto lock = Enter("a test's kernel");
  if (name != nullptr && loaded.insert(name).second) WaitForDevice();
  Enqueue(stream, step);
}

// For such a kernel.
void* fusecomm_doubles_reach(const void* device_pointer) { return Reach(device_pointer); }

}  // extern "C"
}  // namespace fusecomm::doubles

CUstream CUstream_st::Of(CUstream stream) {
  return stream != nullptr ? stream : &fusecomm::doubles::streams.front();
}

CUstream CUstream_st::Create() { return &fusecomm::doubles::streams.emplace_back(); }
