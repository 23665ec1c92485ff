// How the ranks that are left of a communicator agree on who they are, and start another, over the
// out-of-band channel. They go in rounds: a death during one starts the next.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "comm/backend/out_of_band.h"
#include "comm/os/clock.h"

namespace fusecomm {

class Survivors {
 public:
  // What a rank brings to a round.
  struct Presence {
    uint64_t agreements = 0;
    bool is_growing = false;
    bool has_joiner = false;
  };
  struct Roster {
    std::vector<int> members;  // By their old ranks.
    uint64_t agreements = 0;   // The most that any has seen.
    int sponsor = -1;          // The member that speaks for a joiner, if all are growing.
  };

  // `excluded` count as dead.
  Survivors(OutOfBandChannel& channel, int rank, int size, std::span<const int> excluded);

  // Starts a round. Each says that it is here; once all have or are dead, the lowest lists them.
  // Those that are silent after `patience` are left out, if the others outnumber them.
  absl::StatusOr<Roster> Meet(const Presence& own, Duration patience);

  // The rest is among the members of that round.
  absl::Status Say(const std::string& topic, std::string_view text);
  // PeerLost if the round ends first.
  absl::StatusOr<std::string> Hear(const std::string& topic, Time deadline);
  // Calls `done` until it holds, and keeps the channel going meanwhile.
  absl::Status Await(absl::FunctionRef<bool()> done, Time deadline);
  // Says that this rank has its new communicator. False if another wants one more round.
  bool Confirm(Time deadline);

 private:
  void Collect();
  absl::Status Set(const std::string& key, std::string_view text);
  const std::string* Find(const std::string& key) const;
  std::string InRound(std::string_view name, int rank) const;
  bool IsListed(int rank) const { return std::ranges::binary_search(listed_, rank); }
  absl::StatusOr<Roster> Adopt(std::string_view list);
  absl::Status Propose(const std::vector<int>& here, const std::vector<int>& unheard);

  OutOfBandChannel& channel_;
  const int rank_;
  std::vector<int> everyone_;  // Without the excluded.
  std::vector<int> listed_;    // In the last roster.
  uint64_t round_ = 0;
  uint64_t latest_round_ = 0;  // Of any listed rank.
  std::map<std::string, std::string> values_;
  std::string prefix_;  // Ranks with different rosters must not meet.
};

}  // namespace fusecomm
