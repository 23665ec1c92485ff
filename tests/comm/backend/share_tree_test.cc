#include "comm/backend/hierarchical/share_tree.h"

#include <map>
#include <set>

#include "comm/core/numbers.h"
#include "tests/support/ranks.h"

namespace fusecomm::test {
namespace {

using hierarchical::ShareTree;

// Adjacent terms pair up, and an odd one is carried upward.
uint64_t FixedOrderSum(std::vector<uint64_t> terms) {
  for (size_t width = 1; width < terms.size(); width *= 2) {
    for (size_t i = 0; i + width < terms.size(); i += 2 * width)
      terms[i] = MixHash(MixHash(1, terms[i]), terms[i + width]);
  }
  return terms[0];
}

TEST_CASE("on any number of hosts, each unit is summed once, in the fixed order", "[long]") {
  const int hosts = GENERATE(range(2, 75), 129, 511, 513, 1000, 1024);
  std::vector<ShareTree> trees;
  std::vector<uint64_t> inputs;
  // By host, and by the first unit of a share.
  std::vector<std::map<int, uint64_t>> held;
  for (int host = 0; host < hosts; ++host) {
    trees.emplace_back(hosts, host);
    held.push_back({{0, inputs.emplace_back(host)}});
  }
  for (size_t level = 0; level < trees[0].levels().size(); ++level) {
    std::map<std::pair<int, int>, std::vector<int>> sent;
    std::map<std::pair<int, int>, std::vector<int>> expected;
    std::vector<std::map<int, uint64_t>> summed(hosts);
    for (int host = 0; host < hosts; ++host) {
      for (const auto& [share, receiver] : trees[host].levels()[level].handoffs)
        sent[{host, receiver}].push_back(share.first);
      for (const auto& [share, senders] : trees[host].levels()[level].sums) {
        std::vector<uint64_t> terms;
        for (const int sender : senders) {
          if (sender != host) expected[{sender, host}].push_back(share.first);
          terms.push_back(std::prev(held[sender].upper_bound(share.first))->second);
        }
        summed[host][share.first] = FixedOrderSum(terms);
      }
    }
    REQUIRE(sent == expected);
    held = summed;
  }
  std::multiset<int> units;
  for (const auto& shares : held) {
    for (const auto& [unit, sum] : shares) units.insert(sum == FixedOrderSum(inputs) ? unit : -1);
  }
  CHECK(static_cast<int>(units.size()) == trees[0].units());
  CHECK(std::set(units.begin(), units.end()).size() == units.size());
  CHECK(!units.contains(-1));
}

TEST_CASE("a host's peers grow with the logarithm of the hosts") {
  const auto [hosts, peers] = GENERATE(table<int, size_t>({{8, 7}, {64, 14}, {1024, 22}}));
  const ShareTree tree(hosts, hosts - 1);
  size_t handoffs = 0;
  for (const ShareTree::Level& level : tree.levels()) handoffs += level.handoffs.size();
  CHECK(handoffs == peers);
}

}  // namespace
}  // namespace fusecomm::test
