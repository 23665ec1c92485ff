#include "tests/doubles/fabric.h"

#include <dlfcn.h>

#include <array>
#include <sstream>
#include <utility>

#include "tests/doubles/device.h"
#include "tests/doubles/tuning.h"

namespace fusecomm::doubles {
namespace {

// Places in ncclCollNet_v10_t and v11, which are tables of pointers.
enum Entry : size_t { kDevices = 2, kAllGather = 11, kReduceScatter = 12, kEntries = 19 };
using Table = std::array<void*, kEntries>;

bool FabricIs(std::string_view kind) { return Variable("DOUBLES_FABRIC") == kind; }

int CountDevices(int* count) {
  *count = FabricIs("no-device") ? 0 : 1;
  return 0;
}

// plugin/net.cc reads the variables once. Before 2.30, ncclNetPluginUnload closes the plug-in and
// forgets its name when its count, which begins at NCCL_NET_PLUGIN_REF_COUNT, comes down to zero.
struct NetPlugin {
  NetPlugin() : users(Variable("NCCL_NET_PLUGIN_REF_COUNT") == "1" ? 1 : 0) {
    std::istringstream names{std::string(Variable("NCCL_NET_PLUGIN"))};
    for (std::string name; library == nullptr && std::getline(names, name, ',');)
      library = dlopen(name.c_str(), RTLD_NOW);
    for (const char* symbol : {"ncclCollNetPlugin_v10", "ncclCollNetPlugin_v11"}) {
      if (library != nullptr && table == nullptr)
        table = static_cast<Table*>(dlsym(library, symbol));
    }
  }

  void Release() {
    if (--users > 0 || NcclVersion() >= 23000) return;
    table = nullptr;
    dlclose(library);
  }

  int users;
  void* library = nullptr;
  const Table* table = nullptr;
};

NetPlugin& ThePlugin() {
  static NetPlugin plugin;
  return plugin;
}

}  // namespace

extern "C" {
Table ncclCollNetPlugin_v10 = [] {
  Table table{};
  table[kDevices] = reinterpret_cast<void*>(CountDevices);
  if (!FabricIs("all-reduce-only")) table[kAllGather] = table[kReduceScatter] = table[kDevices];
  return table;
}();
}

// ncclNetInit takes the plug-in unless NCCL_NET names one of NCCL's own networks.
Fabric::Fabric(const ncclConfig_t& config)
    : uses_plugin_(ThePlugin().table != nullptr && Variable("NCCL_NET") != "Socket" &&
                   Variable("NCCL_NET") != "IB") {
  if (!uses_plugin_) return;
  ++ThePlugin().users;
  int devices = 0;
  reinterpret_cast<int (*)(int*)>((*ThePlugin().table)[kDevices])(&devices);
  const std::string_view forced = Variable("NCCL_COLLNET_ENABLE");
  offers_collnet_ =
      devices > 0 &&
      (forced.empty() ? config.collnetEnable == 1 && NcclVersion() >= 22700 : forced == "1");
}

Fabric::~Fabric() {
  if (is_half_connected_) Misuse("a communicator was freed with its switch half connected");
  if (uses_plugin_) ThePlugin().Release();
}

// initTransportsRank turns CollNet off everywhere unless every rank has it.
void Fabric::Connect(const ncclConfig_t& config, const Wire& wire, int ranks, int rank) {
  nodes_ = wire.nodes();
  ranks_ = ranks;
  const bool tries = wire.AllOfferCollnet() && nodes_ > 1;
  const bool is_refused =
      FabricIs("refusing") || (FabricIs("refusing-node-1") && wire.NodeOf(rank) == 1);
  const bool is_first_of_node = rank == 0 || wire.NodeOf(rank - 1) != wire.NodeOf(rank);
  if (tries && is_refused && is_first_of_node)
    last_warning = "Cannot initialize CollNet, using point-to-point network instead";
  is_half_connected_ = tries && FabricIs("refusing-node-1") && !is_refused;
  has_switch_ =
      tries && !is_refused && !is_half_connected_ && !(FabricIs("except-rank-1") && rank == 1);
  profiler_.emplace(config.commName, nodes_, ranks, rank);
}

bool Fabric::is_stuck() const { return has_switch_ && FabricIs("stuck"); }

bool Fabric::Announce(const char* function, size_t count, size_t bytes, ncclRedOp_t op) const {
  if (ranks_ == 1) return true;  // ncclLaunchOneRank
  const std::string_view name = function;
  const bool plugin_can =
      has_switch_ &&
      (name == "AllReduce" ||
       (*ThePlugin().table)[name == "AllGather" ? kAllGather : kReduceScatter] != nullptr);
  const char* const algorithm = ChooseAlgorithm(
      name, bytes,
      {nodes_, plugin_can && op == ncclSum, FabricIs("nvls") && nodes_ == 1 && op == ncclSum});
  if (algorithm == nullptr) {
    last_warning = "Error : no algorithm/protocol available";
    return false;
  }
  profiler_->Announce(function, count, algorithm);
  return true;
}

}  // namespace fusecomm::doubles
