// Looks at the network plugin, through which NCCL reaches the switch.
#pragma once

#include <optional>

namespace fusecomm::sharp {

struct NetPlugin {
  bool is_loaded = false;   // By NCCL.
  bool has_device = false;  // Known only if it is loaded.
  bool does_shards = false;
};

// The one that NCCL's variables name, if it offers a switch.
std::optional<NetPlugin> FindNetPlugin();

}  // namespace fusecomm::sharp
