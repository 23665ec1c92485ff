#include "sharp/prerequisites.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "comm/os/machine.h"
#include "sharp/net_plugin.h"
#include "sharp/variables.h"

namespace fusecomm::sharp {

std::optional<std::string> FindObstacle(const GroupInfo& group, Use use) {
  constexpr int kMostRanksOnANode = 8;
  if (group.nccl_version < kFirstVersionWithOption) {
    return "NCCL cannot be asked for SHARP group by group before release 2.27";
  }
  if (const std::optional<std::string> variable = OverridingVariable(use))
    return *variable + " overrides the request";
  int least_nodes = 0;
  if (!absl::SimpleAtoi(EnvironmentVariable("NCCL_COLLNET_NODE_THRESHOLD").value_or(""),
                        &least_nodes))
    least_nodes = 2;
  if (group.ranks == 1 || group.nodes < least_nodes) {
    return absl::StrCat("too few nodes: the group has ", group.nodes, ", and NCCL uses SHARP from ",
                        least_nodes);
  }
  const std::optional<NetPlugin> plugin = FindNetPlugin();
  if (!plugin) {
    return "no plugin: put libnccl-net.so of nccl-rdma-sharp-plugins (it comes with HPC-X) on "
           "LD_LIBRARY_PATH";
  }
  if (group.most_on_a_node > kMostRanksOnANode) {
    return absl::StrCat("a node has ", group.most_on_a_node,
                        " ranks, and NCCL uses SHARP with up to ", kMostRanksOnANode);
  }
  if (group.has_started && !plugin->is_loaded) {
    return "NCCL has not loaded the plugin. Either that is for another release of NCCL, or NCCL "
           "has "
           "forgotten NCCL_NET_PLUGIN since an earlier communicator ended; import fusecomm.torch "
           "or "
           "call fusecomm_offer_profiler before NCCL starts";
  }
  if (group.has_started && !plugin->has_device) {
    return "the plugin has found no device that can reach a SHARP switch (NCCL_DEBUG=INFO shows "
           "its search)";
  }
  if (use == Use::kShards && !plugin->does_shards)
    return "the plugin cannot do the reduce-scatter and all-gather that sharding needs; install a "
           "newer one";
  return std::nullopt;
}

}  // namespace fusecomm::sharp
