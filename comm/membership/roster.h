// What the survivors tell each other in a round, and the roster that follows from it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "comm/membership/numbering.h"
#include "comm/membership/quorum.h"

namespace fusecomm {

// What a rank brings to a round.
struct Presence {
  uint64_t agreements = 0;
  bool is_growing = false;
  bool has_joiner = false;
  std::optional<int> joiner_replaces;
  std::vector<Membership> history;  // The rosters that it has voted for, and those behind them.
  std::vector<int> broken;          // Ranks whose connection to it was closed or reset.
  std::vector<int> unreachable;     // Ranks that it cannot form a communicator with.

  std::string Encode() const;
  static Presence Decode(std::string_view bytes);
};

struct Roster {
  std::vector<int> members;  // By their old ranks.
  uint64_t agreements = 0;   // The most that any has seen.
  int sponsor = -1;          // The member that speaks for a joiner, if all are growing.
  int joiner = -1;           // That one's new rank.
  Numbering numbering;       // Of the new communicator.
  std::vector<Membership> history;

  // Of the ranks that are `present`, those that no earlier roster has left out, and that reach each
  // other. Where two do not, the lower one stays.
  static Roster Of(const std::map<int, Presence>& present, const Numbering& old);

  std::string Encode() const;
  static Roster Decode(std::string_view bytes);
};

}  // namespace fusecomm
