#include "tests/doubles/fabric.h"

#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <string_view>

namespace fusecomm::doubles {
namespace {

constexpr uint64_t kGroupEvent = 1;
constexpr uint64_t kCollectiveEvent = 2;

// Version 5 of the plug-in interface, which nccl.h does not declare.
struct Event {
  uint64_t type;
  void* parent;
  int rank;
  struct {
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
    const char* protocol;
  } collective;
};

struct Profiler {
  const char* name;
  int (*init)(void** context, uint64_t id, int* mask, const char* name, int nodes, int ranks,
              int rank, void* logger);
  int (*start_event)(void* context, void** handle, Event* event);
};

std::string_view Variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Like NCCL, it looks only once, with the process's first communicator.
const Profiler* TheProfiler() {
  static void* const library = Variable("NCCL_PROFILER_PLUGIN").empty()
                                   ? nullptr
                                   : dlopen(std::getenv("NCCL_PROFILER_PLUGIN"), RTLD_NOW);
  return library == nullptr ? nullptr
                            : static_cast<const Profiler*>(dlsym(library, "ncclProfiler_v5"));
}

}  // namespace

extern "C" const int ncclCollNetPlugin_v10 = 0;

Fabric::Fabric(const ncclConfig_t& config, int nodes, int ranks, int rank) {
  const std::string_view fabric = Variable("DOUBLES_FABRIC");
  const std::string_view forced = Variable("NCCL_COLLNET_ENABLE");
  const bool asked = forced.empty() ? config.collnetEnable == 1 : forced == "1";
  const bool granted = fabric == "sharp" || (fabric == "sharp-refusing-rank-1" && rank != 1);
  has_sharp_ = asked && granted && nodes > 1 && !Variable("NCCL_NET_PLUGIN").empty();
  has_nvls_ = fabric == "nvls" && nodes == 1;
  if (TheProfiler() != nullptr)
    TheProfiler()->init(&profiler_context_, 0, &event_mask_, config.commName, nodes, ranks, rank,
                        nullptr);
}

void Fabric::Announce(const char* function, size_t bytes, ncclRedOp_t op) const {
  constexpr size_t kSmallestInSwitch = 1024;
  if ((event_mask_ & kCollectiveEvent) == 0) return;
  const bool suits = op == ncclSum && bytes >= kSmallestInSwitch;
  const char* const algorithm = suits && has_sharp_  ? "COLLNET_DIRECT"
                                : suits && has_nvls_ ? "NVLS"
                                                     : "RING";
  // NCCL also reports the parents of the events that a plug-in asks for.
  for (Event event : {Event{.type = kGroupEvent},
                      Event{.type = kCollectiveEvent,
                            .collective = {.function = function, .algorithm = algorithm}}}) {
    void* handle = nullptr;
    TheProfiler()->start_event(profiler_context_, &handle, &event);
  }
}

}  // namespace fusecomm::doubles
