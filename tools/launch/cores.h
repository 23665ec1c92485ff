// Divides a host's cores among its ranks.
#pragma once

#include <sys/types.h>

#include <vector>

namespace fusecomm::tools {

class CoreShares {
 public:
  explicit CoreShares(int ranks);

  // Every thread of `process`. It does nothing if there are more ranks than cores.
  void Bind(pid_t process, int local_rank) const;

 private:
  const size_t ranks_;
  const std::vector<int> cores_;
};

}  // namespace fusecomm::tools
