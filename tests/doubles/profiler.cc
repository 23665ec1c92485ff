#include "tests/doubles/profiler.h"

#include <dlfcn.h>

#include <array>
#include <cstdlib>
#include <cstring>

#include "tests/doubles/device.h"

namespace fusecomm::doubles {
namespace {

// The product declares NCCL's structs for itself. So that a mistake there cannot be made here too,
// these are the numbers that offsetof and sizeof give in include/plugin/profiler/profiler_v4.h and
// profiler_v5.h of NCCL 2.28.9.
enum Offset : size_t { kType = 0, kFunction = 32, kCount = 56, kAlgorithm = 88, kEventBytes = 112 };
enum Entry : size_t { kInit = 1, kStartEvent = 2, kStopEvent = 3 };
enum Type : uint64_t { kGroup = 1, kCollective = 2, kGroupApi = 1 << 8, kCollectiveApi = 1 << 9 };

// ncclProfilerPluginLoad looks only once, with the process's first communicator.
void* TheLibrary() {
  const char* const named = std::getenv("NCCL_PROFILER_PLUGIN");
  static void* const library = dlopen(named != nullptr ? named : "libnccl-profiler.so", RTLD_NOW);
  return library;
}

template <typename... Arguments>
void Call(void* function, Arguments... arguments) {
  reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

}  // namespace

Profiler::Profiler(const char* communicator, int nodes, int ranks, int rank) {
  const int newest = NcclVersion() >= 22800 ? 5 : NcclVersion() >= 22700 ? 4 : 3;
  for (int each = 4; each <= newest && TheLibrary() != nullptr; ++each) {
    if (void* const found =
            dlsym(TheLibrary(), ("ncclProfiler_v" + std::to_string(each)).c_str())) {
      table_ = static_cast<void* const*>(found);
      interface_ = each;
    }
  }
  const uint64_t hash = 0x1234'5678'9abc;
  if (interface_ == 4)
    Call(table_[kInit], &context_, &mask_, communicator, hash, nodes, ranks, rank, nullptr);
  if (interface_ == 5)
    Call(table_[kInit], &context_, hash, &mask_, communicator, nodes, ranks, rank, nullptr);
}

void* Profiler::Start(uint64_t type, const char* function, size_t count,
                      const char* algorithm) const {
  alignas(8) std::array<unsigned char, kEventBytes> event;
  event.fill(0xee);  // So that reading another field, or padding, goes wrong.
  std::memcpy(&event[kType], &type, interface_ == 4 ? 1 : 8);
  if (type == kCollective) {
    std::memcpy(&event[kFunction], static_cast<void*>(&function), sizeof(function));
    std::memcpy(&event[kCount], &count, sizeof(count));
    std::memcpy(&event[kAlgorithm], static_cast<void*>(&algorithm), sizeof(algorithm));
  }
  void* handle = nullptr;
  Call(table_[kStartEvent], context_, &handle, event.data());
  return handle;
}

void Profiler::Stop(void* handle) const {
  if (handle != nullptr) Call(table_[kStopEvent], handle);
}

// NCCL also reports the parents of the events that a plug-in asks for. In 2.27,
// ncclProfilerStartTaskEvents skips a collective whose group has no handle.
void Profiler::Announce(const char* function, size_t count, const char* algorithm) const {
  if ((mask_ & kCollective) == 0) return;
  if (interface_ >= 5) {
    Stop(Start(kGroupApi));
    Stop(Start(kCollectiveApi));
  }
  void* const group = Start(kGroup);
  if (group != nullptr || NcclVersion() >= 22800)
    Stop(Start(kCollective, function, count, algorithm));
  Stop(group);
}

}  // namespace fusecomm::doubles
