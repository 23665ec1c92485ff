// The numbers that ranks had when their job began. They outlast shrinking, so that a new process
// can take the place of a lost one.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace fusecomm {

struct Numbering {
  std::vector<int> originals;  // By rank, ascending.
  int issued = 0;              // The numbers below this that no rank has are vacant.

  static Numbering Fresh(int size);
  Numbering Keeping(std::span<const int> ranks) const;
  // Returns the joiner's rank. One that is `replacing` a number gets it, or else the lowest that is
  // vacant. Any other becomes the last rank.
  int Admit(std::optional<int> replacing);

  std::string Encode() const;
  static Numbering Decode(std::string_view bytes);
};

}  // namespace fusecomm
