#include "comm/backend/hierarchical/share_tree.h"

#include <algorithm>

namespace fusecomm::hierarchical {
namespace {

constexpr int kRadix = 8;

// Of the blocks of `width` hosts from host `first` on, how many exist and form one group.
int MembersOf(int hosts, int first, int width) {
  return std::min(kRadix, (hosts - first + width - 1) / width);
}

// Who holds `unit` once the block of `width` hosts from `first` on has summed it. A share has
// `share_units` then. The members of a short group take turns at the shares.
int HolderOf(int hosts, int first, int width, int unit, int share_units) {
  for (; width > 1; share_units *= kRadix) {
    width /= kRadix;
    first += unit / share_units % kRadix % MembersOf(hosts, first, width) * width;
  }
  return first;
}

}  // namespace

ShareTree::ShareTree(int hosts, int host) {
  for (int width = 1; width < hosts; width *= kRadix) units_ *= MembersOf(hosts, 0, width);
  std::vector<Share> held = {{0, units_}};
  for (int width = 1; width < hosts; width *= kRadix) {
    const int shares = MembersOf(hosts, 0, width);
    const int first = host / (width * kRadix) * (width * kRadix);
    const int members = MembersOf(hosts, first, width);
    Level& level = levels_.emplace_back();
    for (const Share& whole : held) {
      std::vector<int> group(members);
      for (int member = 0; member < members; ++member)
        group[member] = HolderOf(hosts, first + member * width, width, whole.first, whole.count);
      for (int i = 0; i < shares; ++i) {
        const Share share{whole.first + i * (whole.count / shares), whole.count / shares};
        if (group[i % members] == host) {
          level.sums.push_back({share, group});
        } else {
          level.handoffs.push_back({share, group[i % members]});
        }
      }
    }
    held.clear();
    for (const Sum& sum : level.sums) held.push_back(sum.share);
  }
}

}  // namespace fusecomm::hierarchical
