// Who may go on after a failure, so that two sides of a partition never both do.
//
// A roster takes the place of a communicator only once all its members have voted for it. It must
// hold a majority of the communicator, and of every roster that one of its members has voted for
// since, because others may have seen that one succeed. Two rosters that both succeed therefore
// have a member in common, and neither side can work without it.
//
// A dead rank leaves these counts only if its last vote was for one of those rosters, or for none.
// Otherwise it may have helped another side to its majority before it died.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace fusecomm {

// A vote is the id of a roster, or one of these two.
using Vote = uint64_t;
inline constexpr Vote kNoVote = 0;
inline constexpr Vote kVotesElsewhere = 1;  // Its later votes are another communicator's.

// The ranks that a process on their own host has seen to end, each with its last vote.
using Deaths = std::map<int, Vote>;

struct Membership {
  Vote id;                 // kNoVote for the communicator itself.
  std::vector<int> ranks;  // In the order that they have in the communicator.
};

bool HasLeftTheCount(int rank, const Deaths& deaths, std::span<const Membership> history);

// `roster` is in ascending order. Of two equal halves, the one with the first rank has the quorum.
bool HasQuorum(std::span<const int> roster, const Deaths& deaths,
               std::span<const Membership> history);

}  // namespace fusecomm
