// A profiler plug-in for NCCL, the only interface through which it names each collective's
// algorithm. It is a library of its own, since NCCL looks for symbols that ours must not export.
#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "sharp/algorithm_counts.h"

namespace fusecomm::sharp {
namespace {

constexpr int kCollectiveEvent = 1 << 1;

// The start of an event's description, which for a collective is alike in versions 4 and 5.
struct Event {
  uint8_t type;  // Version 5 has 64 bits here, and these are the lowest.
  void* parent;
  int rank;
  uint64_t sequence;
  const char* function;
  const void* in;
  void* out;
  size_t count;
  int root;
  const char* dtype;
  uint8_t channels;
  uint8_t warps;
  const char* algorithm;
};

struct Watched {
  std::mutex mutex;
  std::map<AlgorithmCounts*, std::string> names;
};

Watched& AllWatched() {
  static Watched& watched = *new Watched;
  return watched;
}

// The mask is the process's, so it is the same for communicators that we do not watch.
int Introduce(void** context, int* mask, const char* name, int nodes) {
  *mask = kCollectiveEvent;
  *context = nullptr;
  const std::scoped_lock lock(AllWatched().mutex);
  for (const auto& [counts, its_name] : AllWatched().names) {
    if (name == nullptr || its_name != name) continue;
    counts->nodes = nodes;
    *context = counts;
  }
  return 0;
}

int InitV4(void** context, int* mask, const char* name, uint64_t /*hash*/, int nodes, int /*ranks*/,
           int /*rank*/, void* /*logger*/) {
  return Introduce(context, mask, name, nodes);
}

int InitV5(void** context, uint64_t /*hash*/, int* mask, const char* name, int nodes, int /*ranks*/,
           int /*rank*/, void* /*logger*/) {
  return Introduce(context, mask, name, nodes);
}

int StartEvent(void* context, void** handle, const Event* event) {
  *handle = context;  // Release 2.27 reports a collective only if its group's event has a handle.
  if (context == nullptr || event->type != kCollectiveEvent) return 0;
  const auto* const function = std::ranges::find(kFunctionNames, event->function);
  if (function == kFunctionNames.end()) return 0;
  AlgorithmCounts& counts = *static_cast<AlgorithmCounts*>(context);
  const std::string_view algorithm = event->algorithm;
  ++(counts.UsesSwitch(algorithm) ? counts.in_switch : counts.elsewhere);
  if (algorithm.starts_with("NVLS")) ++counts.nvls;
  counts.latest[function - kFunctionNames.begin()][std::bit_width(event->count)] = event->algorithm;
  return 0;
}

template <typename... Arguments>
int Ignore(Arguments... /*arguments*/) {
  return 0;
}

}  // namespace

template <typename Init>
struct Plugin {
  const char* name;
  Init* init;
  decltype(&StartEvent) start_event = StartEvent;
  int (*stop_event)(void*) = Ignore;
  int (*record_state)(void*, int, void*) = Ignore;
  int (*finalize)(void*) = Ignore;
};

}  // namespace fusecomm::sharp

// NOLINTBEGIN(readability-identifier-naming): NCCL names these.
extern "C" {
[[gnu::visibility("default")]] extern const auto ncclProfiler_v4 =
    fusecomm::sharp::Plugin{"fusecomm", fusecomm::sharp::InitV4};
[[gnu::visibility("default")]] extern const auto ncclProfiler_v5 =
    fusecomm::sharp::Plugin{"fusecomm", fusecomm::sharp::InitV5};

[[gnu::visibility("default")]] void fusecomm_profiler_watch(
    const char* name, fusecomm::sharp::AlgorithmCounts* counts) {
  auto& watched = fusecomm::sharp::AllWatched();
  const std::scoped_lock lock(watched.mutex);
  if (name == nullptr) {
    watched.names.erase(counts);
  } else {
    // Assigning the characters would need a newer C++ runtime than the oldest systems have.
    watched.names[counts] = std::string(name);
  }
}
}
// NOLINTEND(readability-identifier-naming)
