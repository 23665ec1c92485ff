// The pretended GPU: memory that the host cannot touch, and streams that run only when waited for.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <string>

namespace fusecomm::doubles {

[[noreturn]] void Misuse(const std::string& what);

// Every entry point holds this, and counts itself for fusecomm_doubles_calls().
std::unique_lock<std::mutex> Enter(const char* function);

void* Allocate(size_t bytes);
void Free(void* device_pointer);
bool IsOnDevice(const void* pointer);
// Where the bytes really are. Null stays null, and a host pointer is a misuse.
std::byte* Reach(const void* device_pointer);

// Called again and again, until it returns true.
using Step = std::function<bool()>;
void Enqueue(CUstream stream, Step step);

// These run what is needed, and nothing else. They return whether the stream has got that far.
bool RunUntil(CUstream stream, size_t steps);
void RunUrgentStreams();

}  // namespace fusecomm::doubles

struct CUstream_st {
  std::deque<fusecomm::doubles::Step> pending;
  size_t done = 0;
  bool urgent = false;
  bool capturing = false;
  bool running = false;

  static CUstream Of(CUstream stream);  // Null is the default stream.
  static CUstream Create();
  size_t end() const { return done + pending.size(); }
};
