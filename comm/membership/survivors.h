// How the ranks that are left of a communicator agree on who they are, and start another, over the
// out-of-band channel. They go in numbered rounds, with one vote in each; the loss of a member
// during one starts the next. quorum.h has the rule for who may go on.
#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "comm/membership/out_of_band.h"
#include "comm/membership/roster.h"
#include "comm/os/deadline.h"

namespace fusecomm {

class Survivors {
 public:
  // `excluded` count as dead.
  Survivors(OutOfBandChannel& channel, int rank, Numbering numbering,
            std::span<const int> excluded);

  // Starts a round, and votes in it. Each says that it is here; once all have, or are dead or cut
  // off, the lowest lists them. Those that are silent are waited for as long as `patience`.
  absl::StatusOr<Roster> Meet(Presence own, Duration patience);

  // The rest is among the members of that round.
  absl::Status Say(const std::string& topic, std::string_view text);
  // PeerLost if the round ends first.
  absl::StatusOr<std::string> Hear(const std::string& topic, Deadline& deadline);
  // Calls `done` until it holds, and keeps the channel going meanwhile.
  absl::Status Await(absl::FunctionRef<bool()> done, Deadline& deadline);
  // Says that this rank has its new communicator. False if it takes one more round.
  bool Confirm(Deadline& deadline);

 private:
  using Reach = OutOfBandChannel::Reach;

  absl::Status Refresh();
  absl::Status Set(const std::string& key, std::string_view text);
  const std::string* Find(const std::string& key) const;
  std::string InRound(std::string_view name, int rank = 0) const;
  bool IsListed(int rank) const { return std::ranges::binary_search(listed_, rank); }
  bool IsLost(int rank) const { return deaths_.contains(rank) || cut_off_.contains(rank); }
  absl::Status Arrive(Presence own);
  // Adds those that have come, and returns whether all have that are worth waiting for.
  bool TakeAttendance(std::map<int, Presence>& present, Duration waited) const;
  absl::StatusOr<Roster> Adopt(std::string_view list);

  OutOfBandChannel& channel_;
  const int rank_;
  const Numbering numbering_;
  const int size_;
  Membership everyone_;              // Without the excluded.
  std::vector<Membership> history_;  // Behind it.
  std::vector<int> listed_;          // In the last roster.
  Deaths deaths_;
  std::set<int> cut_off_;
  uint64_t round_ = 0;
  uint64_t latest_round_ = 0;  // Of any listed rank.
  std::map<std::string, std::string> values_;
  std::string prefix_;  // Ranks with different rosters must not meet.
};

}  // namespace fusecomm
