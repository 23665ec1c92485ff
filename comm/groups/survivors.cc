#include "comm/groups/survivors.h"

#include <thread>

#include "comm/core/health.h"
#include "comm/core/numbers.h"
#include "comm/core/text.h"
#include "comm/core/wire.h"

namespace fusecomm {
namespace {

void Rest() { std::this_thread::sleep_for(std::chrono::microseconds(500)); }

std::string EncodeRanks(std::span<const int> ranks) {
  return {reinterpret_cast<const char*>(ranks.data()), ranks.size_bytes()};
}

std::vector<int> DecodeRanks(std::string_view bytes) {
  std::vector<int> ranks(bytes.size() / sizeof(int));
  bytes.copy(reinterpret_cast<char*>(ranks.data()), ranks.size() * sizeof(int));
  return ranks;
}

// Of two equal halves, the one with the lowest rank.
bool Outnumber(const std::vector<int>& here, const std::vector<int>& unheard) {
  return here.size() > unheard.size() || (here.size() == unheard.size() && here[0] < unheard[0]);
}

absl::Status LeftOut(int rank) {
  return TimedOut("shrink: the others have gone on without rank ", rank);
}

}  // namespace

Survivors::Survivors(OutOfBandChannel& channel, int rank, int size, std::span<const int> excluded)
    : channel_(channel), rank_(rank) {
  for (int each = 0; each < size; ++each) {
    if (std::ranges::count(excluded, each) == 0) everyone_.push_back(each);
  }
  listed_ = everyone_;
}

absl::Status Survivors::Set(const std::string& key, std::string_view text) {
  return channel_.Broadcast(WireWriter().Number(rank_).Number(round_).Text(key).Text(text).bytes());
}

void Survivors::Collect() {
  for (const std::string& message : channel_.Collect()) {
    WireReader reader(message);
    if (!IsListed(static_cast<int>(reader.Number()))) continue;
    latest_round_ = std::max(latest_round_, reader.Number());
    const std::string_view key = reader.Text();
    values_.emplace(key, reader.Text());
  }
}

const std::string* Survivors::Find(const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? nullptr : &found->second;
}

std::string Survivors::InRound(std::string_view name, int rank) const {
  return absl::StrCat(round_, "/", name, "/", rank);
}

absl::StatusOr<Survivors::Roster> Survivors::Meet(const Presence& own, Duration patience) {
  constexpr std::chrono::seconds kTimeForTheList(2);
  round_ = std::max(round_ + 1, latest_round_);
  WireWriter presence;
  presence.Text(EncodeRanks(listed_)).Number(own.agreements);
  presence.Number(own.is_growing ? 1 : 0).Number(own.has_joiner ? 1 : 0);
  FUSECOMM_RETURN_IF_ERROR(Set(InRound("here", rank_), presence.bytes()));
  for (const Time deadline = Now() + patience;; Rest()) {
    // First, since those that have gone on may look dead, but have said so before.
    std::vector<int> alive;
    std::ranges::remove_copy_if(everyone_, std::back_inserter(alive),
                                [this](int rank) { return channel_.IsGone(rank); });
    Collect();
    if (latest_round_ > round_) return Meet(own, patience);
    if (const std::string* list = Find(InRound("roster", 0))) return Adopt(*list);
    std::vector<int> here;
    std::vector<int> unheard;
    for (const int rank : alive) {
      const std::string* theirs = IsListed(rank) ? Find(InRound("here", rank)) : nullptr;
      (theirs != nullptr ? here : unheard).push_back(rank);
      if (theirs != nullptr &&
          std::ranges::count(DecodeRanks(WireReader(*theirs).Text()), rank_) == 0)
        return LeftOut(rank_);
    }
    if (Now() < deadline &&
        std::ranges::any_of(unheard, [this](int rank) { return IsListed(rank); }))
      continue;
    FUSECOMM_RETURN_IF_ERROR(Propose(here, unheard));
    if (Now() > deadline + patience + kTimeForTheList)
      return TimedOut("shrink: rank ", here[0], " has stopped answering");
  }
}

// Unheard ranks may be alive behind a partition, and only one side may go on. Its ranks may or may
// not know of the last roster, so this side must be the larger either way.
absl::Status Survivors::Propose(const std::vector<int>& here, const std::vector<int>& unheard) {
  std::vector<int> listed;
  std::ranges::set_intersection(unheard, listed_, std::back_inserter(listed));
  if (!Outnumber(here, unheard) || !Outnumber(here, listed))
    return TimedOut("shrink: too few ranks have come to go on without ", NameRanks(unheard));
  if (here[0] != rank_) return absl::OkStatus();
  Roster roster;
  bool all_grow = true;
  for (const int rank : here) {
    WireReader presence(*Find(InRound("here", rank)));
    presence.Text();
    roster.agreements = std::max(roster.agreements, presence.Number());
    all_grow &= presence.Number() != 0;
    if (presence.Number() != 0 && roster.sponsor < 0) roster.sponsor = rank;
  }
  return Set(InRound("roster", 0), WireWriter()
                                       .Text(EncodeRanks(here))
                                       .Number(roster.agreements)
                                       .Number(all_grow ? roster.sponsor : -1)
                                       .bytes());
}

absl::StatusOr<Survivors::Roster> Survivors::Adopt(std::string_view list) {
  WireReader reader(list);
  Roster roster{DecodeRanks(reader.Text()), reader.Number(), static_cast<int>(reader.Number())};
  listed_ = roster.members;
  if (!IsListed(rank_)) return LeftOut(rank_);
  prefix_ = absl::StrCat(round_, "/", MixHash(0, list), "/");
  return roster;
}

absl::Status Survivors::Say(const std::string& topic, std::string_view text) {
  return Set(prefix_ + topic, text);
}

absl::Status Survivors::Await(absl::FunctionRef<bool()> done, Time deadline) {
  for (Collect(); !done(); Collect()) {
    if (latest_round_ > round_) return PeerLost("shrink: another rank has begun again");
    for (const int member : listed_) {
      if (channel_.IsGone(member))
        return PeerLost("shrink: ", DescribeDeparture(member, Departure::kVanished));
    }
    if (Now() > deadline) return TimedOut("shrink: a rank has stopped answering");
    Rest();
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> Survivors::Hear(const std::string& topic, Time deadline) {
  FUSECOMM_RETURN_IF_ERROR(Await([&] { return Find(prefix_ + topic) != nullptr; }, deadline));
  return *Find(prefix_ + topic);
}

// A rank that dies or stops now is the new communicator's to notice.
bool Survivors::Confirm(Time deadline) {
  if (!Say(absl::StrCat("made/", rank_), "").ok()) return false;
  for (;; Rest()) {
    const bool all_settled = std::ranges::all_of(listed_, [this](int member) {
      return Find(absl::StrCat(prefix_, "made/", member)) != nullptr || channel_.IsGone(member);
    });
    Collect();
    if (latest_round_ > round_) return false;
    if (all_settled || Now() > deadline) break;
  }
  channel_.Deliver(listed_);
  return true;
}

}  // namespace fusecomm
