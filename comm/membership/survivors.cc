#include "comm/membership/survivors.h"

#include "comm/core/health.h"
#include "comm/core/numbers.h"
#include "comm/core/text.h"
#include "comm/core/wire.h"

namespace fusecomm {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr std::chrono::microseconds kRest(500);
// For a rank whose connection has broken to answer a new one. It outlasts one lost SYN.
constexpr milliseconds kTimeToReconnect(1500);
// For word of a death to arrive, which alone can give a quorum to ranks that are cut off.
constexpr seconds kTimeForWitnesses(10);
constexpr seconds kTimeForTheList(2);
// For news that a lost member had said all that was needed, if only to others.
constexpr milliseconds kTimeForHearsay(500);

constexpr std::string_view kDeath = "death";

absl::Status LeftOut(int rank) {
  return TimedOut("shrink: the others have gone on without rank ", rank);
}

}  // namespace

Survivors::Survivors(OutOfBandChannel& channel, int rank, Numbering numbering,
                     std::span<const int> excluded)
    : channel_(channel),
      rank_(rank),
      numbering_(std::move(numbering)),
      size_(static_cast<int>(numbering_.originals.size())),
      everyone_{kNoVote} {
  for (int each = 0; each < size_; ++each) {
    if (std::ranges::count(excluded, each) == 0) listed_.push_back(each);
  }
  everyone_.ranks = listed_;
}

absl::Status Survivors::Set(const std::string& key, std::string_view text) {
  return channel_.Broadcast(WireWriter().Number(rank_).Number(round_).Text(key).Text(text).bytes());
}

absl::Status Survivors::Refresh() {
  // Losses first, since those that have gone on look lost, but have said so before.
  for (const int rank : listed_) {
    if (channel_.ReachOf(rank) == Reach::kCutOff) cut_off_.insert(rank);
  }
  for (const auto& [rank, vote] : channel_.KnownDeaths()) {
    if (deaths_.emplace(rank, vote).second)
      FUSECOMM_RETURN_IF_ERROR(
          Set(std::string(kDeath), WireWriter().Number(rank).Number(vote).bytes()));
  }
  for (const std::string& message : channel_.Collect()) {
    WireReader reader(message);
    const bool is_listed = IsListed(static_cast<int>(reader.Number()));
    const uint64_t round = reader.Number();
    const std::string_view key = reader.Text();
    const std::string_view text = reader.Text();
    if (key == kDeath) {
      WireReader death(text);
      const auto rank = static_cast<int>(death.Number());
      deaths_.emplace(rank, death.Number());
    } else if (is_listed) {
      latest_round_ = std::max(latest_round_, round);
      values_.emplace(key, text);
    }
  }
  return absl::OkStatus();
}

const std::string* Survivors::Find(const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? nullptr : &found->second;
}

std::string Survivors::InRound(std::string_view name, int rank) const {
  return absl::StrCat(round_, "/", name, "/", rank);
}

absl::Status Survivors::Arrive(Presence own) {
  own.history = history_;
  for (const int rank : listed_) {
    const Reach reach = channel_.ReachOf(rank);
    if (reach == Reach::kBroken || reach == Reach::kCutOff) own.broken.push_back(rank);
    // A member that has not been reached in a whole round would make the next one fail too.
    if (reach == Reach::kCutOff || (reach != Reach::kReached && !history_.empty()))
      own.unreachable.push_back(rank);
  }
  round_ = std::max(round_ + 1, latest_round_);
  return Set(InRound("here", rank_), own.Encode());
}

bool Survivors::TakeAttendance(std::map<int, Presence>& present, Duration waited) const {
  std::vector<int> absent;
  for (const int rank : listed_) {
    if (IsLost(rank)) {
      present.erase(rank);
    } else if (!present.contains(rank)) {
      const std::string* const theirs = Find(InRound("here", rank));
      if (theirs != nullptr) present[rank] = Presence::Decode(*theirs);
      if (theirs == nullptr) absent.push_back(rank);
    }
  }
  return std::ranges::all_of(absent, [&](int rank) {
    return waited > kTimeToReconnect && channel_.ReachOf(rank) != Reach::kReached &&
           std::ranges::any_of(present, [rank](const auto& other) {
             return std::ranges::binary_search(other.second.broken, rank);
           });
  });
}

absl::StatusOr<Roster> Survivors::Meet(Presence own, Duration patience) {
  FUSECOMM_RETURN_IF_ERROR(Arrive(own));
  const Duration longest = 2 * patience + kTimeForTheList;
  std::map<int, Presence> present;
  for (Deadline deadline(longest); !deadline.passed(); deadline.Sleep(kRest)) {
    FUSECOMM_RETURN_IF_ERROR(Refresh());
    if (const std::string* list = Find(InRound("roster"))) return Adopt(*list);
    if (latest_round_ > round_) return Meet(std::move(own), patience);
    const Duration waited = longest - deadline.left();
    if (!TakeAttendance(present, waited) && waited < patience) continue;

    const Roster roster = Roster::Of(present, numbering_);
    if (!std::ranges::binary_search(roster.members, rank_)) return LeftOut(rank_);
    std::vector<Membership> history = roster.history;
    history.push_back(everyone_);
    if (HasQuorum(roster.members, deaths_, history)) {
      if (roster.members[0] != rank_) continue;
      // Before the vote, or this rank's death in between would look like a vote for another side.
      const std::string list = roster.Encode();
      FUSECOMM_RETURN_IF_ERROR(Set(InRound("roster"), list));
      return Adopt(list);
    }
    const bool hopes_for_ranks = std::ranges::any_of(
        listed_, [&](int rank) { return !IsLost(rank) && !present.contains(rank); });
    if (waited < (hopes_for_ranks ? patience : std::min<Duration>(patience, kTimeForWitnesses)))
      continue;
    std::vector<int> missing;
    std::ranges::copy_if(everyone_.ranks, std::back_inserter(missing), [&](int rank) {
      return !std::ranges::binary_search(roster.members, rank) &&
             !HasLeftTheCount(rank, deaths_, history);
    });
    return TimedOut("shrink: too few ranks have come to go on without ", NameRanks(missing),
                    ", which may have gone on elsewhere");
  }
  return TimedOut("shrink: rank ", present.begin()->first, " has stopped answering");
}

absl::StatusOr<Roster> Survivors::Adopt(std::string_view list) {
  Roster roster = Roster::Decode(list);
  listed_ = roster.members;
  if (!IsListed(rank_)) return LeftOut(rank_);
  const Vote vote = std::max(MixHash(round_, list), kVotesElsewhere + 1);
  FUSECOMM_RETURN_IF_ERROR(channel_.RecordVote(vote));
  history_ = roster.history;
  history_.push_back({vote, roster.members});
  // The joiner will count in the new communicator, and so must count against any other side.
  std::vector<int>& ranks = history_.back().ranks;
  if (roster.sponsor >= 0) ranks.insert(ranks.begin() + roster.joiner, size_);
  prefix_ = absl::StrCat(vote, "/");
  return roster;
}

absl::Status Survivors::Say(const std::string& topic, std::string_view text) {
  return Set(prefix_ + topic, text);
}

absl::Status Survivors::Await(absl::FunctionRef<bool()> done, Deadline& deadline) {
  for (;; deadline.Sleep(kRest)) {
    FUSECOMM_RETURN_IF_ERROR(Refresh());
    if (done()) return absl::OkStatus();
    if (latest_round_ > round_) return PeerLost("shrink: another rank has begun again");
    for (const int member : listed_) {
      if (IsLost(member))
        return PeerLost("shrink: ", DescribeDeparture(member, Departure::kVanished));
    }
    if (deadline.passed()) return TimedOut("shrink: a rank has stopped answering");
  }
}

absl::StatusOr<std::string> Survivors::Hear(const std::string& topic, Deadline& deadline) {
  FUSECOMM_RETURN_IF_ERROR(Await([&] { return Find(prefix_ + topic) != nullptr; }, deadline));
  return *Find(prefix_ + topic);
}

// A rank that dies now is the new communicator's to notice.
bool Survivors::Confirm(Deadline& deadline) {
  if (!Say(absl::StrCat("made/", rank_), "").ok()) return false;
  for (;; deadline.Sleep(kRest)) {
    if (!Refresh().ok()) return false;
    if (Find(prefix_ + "done") != nullptr) break;
    if (latest_round_ > round_) return false;
    bool all_settled = true;
    for (const int member : listed_) {
      if (Find(absl::StrCat(prefix_, "made/", member)) != nullptr ||
          HasLeftTheCount(member, deaths_, history_))
        continue;
      all_settled = false;
      if (IsLost(member)) deadline.Shorten(kTimeForHearsay);
    }
    if (all_settled) break;
    if (deadline.passed()) return false;
  }
  if (!channel_.RecordVote(kVotesElsewhere).ok()) return false;
  Say("done", "").IgnoreError();
  channel_.Deliver(listed_);
  return true;
}

}  // namespace fusecomm
