#include "sharp/prerequisites.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace fusecomm::sharp {
namespace {

// Older releases ignore the request without a word.
constexpr int kFirstVersionWithOption = 22700;
constexpr int kMostRanksOnANode = 8;

std::string Variable(const char* name) {
  return std::string(absl::NullSafeStringView(std::getenv(name)));
}

// As parseList in NCCL's graph/tuning.cc reads it: "ring;allreduce:^tree,nvls".
bool AllowsAllReduceInSwitch(std::string_view algorithms) {
  bool allowed = true;
  for (const std::string_view rule : absl::StrSplit(algorithms, ';', absl::SkipEmpty())) {
    const size_t colon = rule.find(':');
    if (colon != std::string_view::npos && rule.substr(0, colon) != "allreduce") continue;
    std::string_view list = rule.substr(colon + 1);
    const bool excludes = absl::ConsumePrefix(&list, "^");
    const std::set<std::string_view> names = absl::StrSplit(list, ',');
    allowed =
        std::ranges::any_of(std::array{"collnetdirect", "collnetchain", "nvls"},
                            [&](const char* name) { return names.contains(name) != excludes; });
  }
  return allowed;
}

std::optional<std::string> OverridingVariable() {
  if (Variable("NCCL_COLLNET_ENABLE") == "0") return "NCCL_COLLNET_ENABLE=0";
  if (Variable("NCCL_SHARP_DISABLE") == "1") return "NCCL_SHARP_DISABLE=1";
  if (absl::EqualsIgnoreCase(Variable("NCCL_NET_PLUGIN"), "none")) return "NCCL_NET_PLUGIN=none";
  const std::string algorithms = Variable("NCCL_ALGO");
  if (!AllowsAllReduceInSwitch(absl::AsciiStrToLower(algorithms))) return "NCCL_ALGO=" + algorithms;
  return std::nullopt;
}

// How every version of NCCL's interface begins.
struct CollNetPlugin {
  const char* name;
  void* init;
  int (*devices)(int* count);
};

// Under any of the names that NCCL tries.
const CollNetPlugin* FindCollNetPlugin() {
  const std::string names = Variable("NCCL_NET_PLUGIN");
  for (const std::string_view name : absl::StrSplit(
           names.empty() ? std::string_view("libnccl-net.so") : names, ',', absl::SkipEmpty())) {
    for (const std::string& file : {std::string(name), absl::StrCat("libnccl-net-", name, ".so")}) {
      void* const library = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
      for (int version = 32; library != nullptr && version >= 6; --version) {
        if (void* const found =
                dlsym(library, absl::StrCat("ncclCollNetPlugin_v", version).c_str()))
          return static_cast<const CollNetPlugin*>(found);
      }
    }
  }
  return nullptr;
}

}  // namespace

bool PluginHasDevice() {
  const CollNetPlugin* const plugin = FindCollNetPlugin();
  int count = 0;
  return plugin != nullptr && plugin->devices(&count) == 0 && count > 0;
}

std::optional<std::string> FindObstacle(const GroupInfo& group) {
  if (group.nccl_version < kFirstVersionWithOption) {
    return "NCCL cannot be asked for SHARP group by group before release 2.27";
  }
  if (const std::optional<std::string> variable = OverridingVariable())
    return *variable + " overrides the request";
  int least_nodes = 0;
  if (!absl::SimpleAtoi(Variable("NCCL_COLLNET_NODE_THRESHOLD"), &least_nodes)) least_nodes = 2;
  if (group.ranks == 1 || group.nodes < least_nodes) {
    return absl::StrCat("too few nodes: the group has ", group.nodes, ", and NCCL uses SHARP from ",
                        least_nodes);
  }
  if (FindCollNetPlugin() == nullptr) {
    return "no plugin: put libnccl-net.so of nccl-rdma-sharp-plugins (it comes with HPC-X) on "
           "LD_LIBRARY_PATH";
  }
  if (group.most_on_a_node > kMostRanksOnANode) {
    return absl::StrCat("a node has ", group.most_on_a_node,
                        " ranks, and NCCL uses SHARP with up to ", kMostRanksOnANode);
  }
  return std::nullopt;
}

}  // namespace fusecomm::sharp
