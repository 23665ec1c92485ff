// What SHARP needs of NCCL, the machine and the group.
#pragma once

#include <optional>
#include <string>

namespace fusecomm::sharp {

struct GroupInfo {
  int nccl_version = 0;
  int ranks = 0;
  int nodes = 0;
  int most_on_a_node = 0;
};

// What on this machine would keep SHARP from a group like this, if anything is known to.
std::optional<std::string> FindObstacle(const GroupInfo& group);

// Asks the network plugin, which NCCL must have started.
bool PluginHasDevice();

}  // namespace fusecomm::sharp
