#include "comm/membership/quorum.h"

#include <algorithm>

namespace fusecomm {

bool HasLeftTheCount(int rank, const Deaths& deaths, std::span<const Membership> history) {
  const auto death = deaths.find(rank);
  return death != deaths.end() && std::ranges::count(history, death->second, &Membership::id) > 0;
}

bool HasQuorum(std::span<const int> roster, const Deaths& deaths,
               std::span<const Membership> history) {
  return std::ranges::all_of(history, [&](const Membership& membership) {
    std::vector<int> with;
    std::vector<int> without;
    for (const int rank : membership.ranks) {
      if (std::ranges::binary_search(roster, rank)) {
        with.push_back(rank);
      } else if (!HasLeftTheCount(rank, deaths, history)) {
        without.push_back(rank);
      }
    }
    return without.empty() || with.size() > without.size() ||
           (with.size() == without.size() && with[0] < without[0]);
  });
}

}  // namespace fusecomm
