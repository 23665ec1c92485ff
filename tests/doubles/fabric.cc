#include "tests/doubles/fabric.h"

#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "tests/doubles/device.h"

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

// ncclProfilerPluginLoad looks only once, with the process's first communicator.
const Profiler* TheProfiler() {
  const char* const named = std::getenv("NCCL_PROFILER_PLUGIN");
  static void* const library = dlopen(named != nullptr ? named : "libnccl-profiler.so", RTLD_NOW);
  return library == nullptr ? nullptr
                            : static_cast<const Profiler*>(dlsym(library, "ncclProfiler_v5"));
}

// ncclNetPluginUnload forgets the name when its count, from NCCL_NET_PLUGIN_REF_COUNT, reaches
// zero.
int plugin_users = -1;
bool plugin_forgotten = false;

int CountDevices(int* count) {
  *count = Variable("DOUBLES_FABRIC") == "no-device" ? 0 : 1;
  return 0;
}

}  // namespace

struct CollNetPlugin {
  const char* name;
  void* init;
  int (*devices)(int* count);
};
extern "C" const CollNetPlugin ncclCollNetPlugin_v10{"double", nullptr, CountDevices};

Fabric::Fabric(const ncclConfig_t& config, const Wire& wire, int ranks, int rank) {
  if (plugin_users < 0) plugin_users = Variable("NCCL_NET_PLUGIN_REF_COUNT") == "1" ? 1 : 0;
  ++plugin_users;
  const std::string_view fabric = Variable("DOUBLES_FABRIC");
  const std::string_view forced = Variable("NCCL_COLLNET_ENABLE");
  const bool asked = forced.empty() ? config.collnetEnable == 1 : forced == "1";
  const bool has_plugin = !plugin_forgotten && Variable("NCCL_NET_PLUGIN").find("libgpu_doubles") !=
                                                   std::string_view::npos;
  has_sharp_ = asked && has_plugin && wire.nodes() > 1 && fabric.starts_with("sharp");
  if (fabric == "sharp-except-rank-1" && rank == 1) has_sharp_ = false;
  if (fabric == "sharp-refusing-node-1" && wire.node() == 1) has_sharp_ = false;
  stalls_ = fabric == "sharp-refusing-node-1" && has_sharp_;
  has_nvls_ = fabric == "nvls" && wire.nodes() == 1;
  if (TheProfiler() != nullptr)
    TheProfiler()->init(&profiler_context_, 0, &event_mask_, config.commName, wire.nodes(), ranks,
                        rank, nullptr);
}

Fabric::~Fabric() { plugin_forgotten |= --plugin_users == 0; }

void Fabric::Announce(const char* function, size_t bytes, ncclRedOp_t op) const {
  constexpr size_t kSmallestInSwitch = 1024;
  if ((event_mask_ & kCollectiveEvent) == 0) return;
  const bool suits = op == ncclSum && bytes >= kSmallestInSwitch &&
                     (function == std::string_view("AllReduce") ||
                      Variable("DOUBLES_FABRIC") != "sharp-for-all-reduce");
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
