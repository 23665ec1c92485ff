// NCCL's side of its profiler plug-in (plugin/profiler.cc), as each release has it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fusecomm::doubles {

class Profiler {
 public:
  Profiler(const char* communicator, int nodes, int ranks, int rank);

  void Announce(const char* function, size_t count, const char* algorithm) const;

 private:
  // The handle that the plug-in has given it.
  void* Start(uint64_t type, const char* function = nullptr, size_t count = 0,
              const char* algorithm = nullptr) const;
  void Stop(void* handle) const;

  void* const* table_ = nullptr;
  int interface_ = 0;
  void* context_ = nullptr;
  int mask_ = 0;
};

}  // namespace fusecomm::doubles
