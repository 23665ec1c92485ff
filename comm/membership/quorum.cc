#include "comm/membership/quorum.h"

#include <algorithm>
#include <optional>

namespace fusecomm {

bool HasLeftTheCount(int rank, const Deaths& deaths, std::span<const Membership> history) {
  const auto death = deaths.find(rank);
  return death != deaths.end() && std::ranges::count(history, death->second, &Membership::id) > 0;
}

bool HasQuorum(std::span<const int> roster, const Deaths& deaths,
               std::span<const Membership> history) {
  return std::ranges::all_of(history, [&](const Membership& membership) {
    int lead = 0;
    std::optional<bool> has_first;
    for (const int rank : membership.ranks) {
      const bool is_with = std::ranges::binary_search(roster, rank);
      if (!is_with && HasLeftTheCount(rank, deaths, history)) continue;
      lead += is_with ? 1 : -1;
      has_first = has_first.value_or(is_with);
    }
    return lead > 0 || (lead == 0 && has_first.value_or(true));
  });
}

}  // namespace fusecomm
