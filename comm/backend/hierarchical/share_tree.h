// Who sums what in a large all-reduce across hosts.
//
// Hosts form groups of eight neighbours, those form groups of eight, and so on, as in the fixed
// order. At each level a host splits what it holds among the members of its group and sums its own
// share; the results then go back the same way. So the peers grow with the logarithm of the hosts.
#pragma once

#include <vector>

namespace fusecomm::hierarchical {

class ShareTree {
 public:
  // A run of the equal units into which the data is cut.
  struct Share {
    int first;
    int count;
  };
  struct Sum {
    Share share;
    std::vector<int> hosts;  // Whose partials it adds, in order. This host is one.
  };
  struct Handoff {
    Share share;
    int host;
  };
  // Two hosts meet at one level only, where both list their shares in ascending order.
  struct Level {
    std::vector<Sum> sums;
    std::vector<Handoff> handoffs;
  };

  ShareTree(int hosts, int host);

  int units() const { return units_; }
  const std::vector<Level>& levels() const { return levels_; }

 private:
  int units_ = 1;
  std::vector<Level> levels_;
};

}  // namespace fusecomm::hierarchical
