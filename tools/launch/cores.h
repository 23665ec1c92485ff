// Divides a host's cores among its ranks, so that each rank's memory can be on one NUMA node.
//
// Only the CPUs that the launcher may use count. Nodes get ranks in proportion to their cores, with
// neighbouring ranks together, and a rank has several nodes only if there are fewer ranks than
// nodes. Within a node a rank has whole cores, unless there are more ranks than cores.
#pragma once

#include <sys/types.h>

#include <vector>

namespace fusecomm::tools {

class CoreShares {
 public:
  explicit CoreShares(int ranks);

  // Every thread of `process`. It does nothing if there are more ranks than CPUs.
  void Bind(pid_t process, int local_rank) const;

 private:
  std::vector<std::vector<int>> shares_;  // The CPUs of each rank.
};

}  // namespace fusecomm::tools
