// The pretended GPU: memory that the host cannot touch, and streams that run only when waited for.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace fusecomm::doubles {

[[noreturn]] void Misuse(const std::string& what);
std::string_view Variable(const char* name);
// DOUBLES_NCCL_VERSION, or else that of nccl.h.
int NcclVersion();

// Every entry point holds this, and counts itself for fusecomm_doubles_calls().
std::unique_lock<std::mutex> Enter(const char* function);

// Memory that is `mapped`, as cuMemMap's is, faults once it has been freed.
void* Allocate(size_t bytes, bool mapped = false);
// Does not wait for the kernels that use it.
void Free(void* device_pointer);
bool IsOnDevice(const void* pointer);
// Where the bytes really are. Null stays null, and a host pointer is a misuse.
std::byte* Reach(const void* device_pointer);
void* DevicePointerOf(void* reached);

// Called again and again, until it returns true. A graph runs a new copy in each replay.
using Step = std::function<bool()>;
// Blocks while the stream's queue is full.
void Enqueue(CUstream stream, Step step);

// Runs what is needed, and nothing else. Returns whether the stream has got that far.
bool RunUntil(CUstream stream, size_t steps);

// These block the caller, and let other threads enter meanwhile.
void WaitUntil(const std::function<bool()>& done);
void WaitForDevice();
// With DOUBLES_SLOW=1 it takes that long, as opening and closing do on a real GPU.
void TakeTime(int milliseconds);
// Lets the library's own streams, which have a high priority, run as far as they can.
void RunUrgentStreams();

}  // namespace fusecomm::doubles

struct CUgraph_st {
  std::vector<fusecomm::doubles::Step> steps;
  std::vector<CUstream> streams;  // The first began the capture.
  bool ended = false;
  bool is_invalid = false;
};

struct CUstream_st {
  std::deque<fusecomm::doubles::Step> pending;
  size_t done = 0;
  bool urgent = false;
  bool running = false;
  CUgraph capture = nullptr;
  size_t captured = 0;
  size_t joined = 0;  // How many of the captured steps another stream waits for.

  static CUstream Of(CUstream stream);  // Null is the default stream.
  static CUstream Create();
  size_t end() const { return done + pending.size(); }
};
