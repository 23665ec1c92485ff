#include "sharp/prerequisites.h"

#include <dlfcn.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace fusecomm::sharp {
namespace {

// Older releases ignore the request without a word.
constexpr int kFirstVersionWithOption = 22700;
constexpr int kMostRanksOnANode = 8;

std::string Variable(const char* name) {
  return std::string(absl::NullSafeStringView(std::getenv(name)));
}

std::optional<std::string> OverridingVariable() {
  if (Variable("NCCL_COLLNET_ENABLE") == "0") return "NCCL_COLLNET_ENABLE=0";
  if (Variable("NCCL_SHARP_DISABLE") == "1") return "NCCL_SHARP_DISABLE=1";
  if (Variable("NCCL_NET_PLUGIN") == "none") return "NCCL_NET_PLUGIN=none";
  const std::string allowed = Variable("NCCL_ALGO");
  const bool names_it = absl::StrContains(absl::AsciiStrToLower(allowed), "collnet");
  if (!allowed.empty() && names_it == absl::StrContains(allowed, '^'))
    return "NCCL_ALGO=" + allowed;
  return std::nullopt;
}

// Under any of the names that NCCL tries, and in any version of the interface.
bool HasCollNetPlugin() {
  std::string name = Variable("NCCL_NET_PLUGIN");
  if (name.empty()) name = "libnccl-net.so";
  for (const std::string& file : {name, absl::StrCat("libnccl-net-", name, ".so")}) {
    void* const library = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
    for (int version = 6; library != nullptr && version < 32; ++version) {
      if (dlsym(library, absl::StrCat("ncclCollNetPlugin_v", version).c_str()) != nullptr)
        return true;
    }
  }
  return false;
}

}  // namespace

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
  if (!HasCollNetPlugin()) {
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
