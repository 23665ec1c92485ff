#include "comm/bootstrap/store_attempt.h"

#include <thread>

#include "comm/core/text.h"
#include "comm/core/wire.h"

namespace fusecomm {
namespace {

constexpr std::chrono::milliseconds kLongestBetweenLooks(100);

std::string Prefix(uint64_t attempt) { return absl::StrCat("fusecomm/", attempt, "/"); }
std::string SupersededKey(uint64_t attempt) { return Prefix(attempt) + "superseded"; }
std::string LastAttemptKey(int rank) { return absl::StrCat("fusecomm/attempts/", rank); }

}  // namespace

absl::StatusOr<StoreAttempt> StoreAttempt::Enter(Store& store, int rank, int size) {
  uint64_t number = 1;
  FUSECOMM_ASSIGN_OR_RETURN(const std::optional<std::string> last, store.Get(LastAttemptKey(rank)));
  if (last) {
    WireReader reader(*last);
    number = reader.Number();
    FUSECOMM_RETURN_IF_ERROR(
        DeathWatch::RefuseDuplicate(store, Prefix(number), rank, reader.Text()));
    FUSECOMM_RETURN_IF_ERROR(store.Set(SupersededKey(number++), "1"));
  }
  for (;; ++number) {
    FUSECOMM_ASSIGN_OR_RETURN(const std::optional<std::string> mark,
                              store.Get(SupersededKey(number)));
    if (mark) continue;
    FUSECOMM_ASSIGN_OR_RETURN(const bool is_stale,
                              DeathWatch::IsFromEarlierLaunch(store, Prefix(number)));
    FUSECOMM_ASSIGN_OR_RETURN(const std::optional<std::string> table,
                              store.Get(Prefix(number) + "0/table"));
    if (!is_stale && !table) return Begin(store, rank, size, number);
    FUSECOMM_RETURN_IF_ERROR(store.Set(SupersededKey(number), "1"));
  }
}

absl::StatusOr<StoreAttempt> StoreAttempt::Begin(Store& store, int rank, int size,
                                                 uint64_t number) {
  FUSECOMM_ASSIGN_OR_RETURN(DeathWatch watch, DeathWatch::Join(store, Prefix(number), rank));
  FUSECOMM_RETURN_IF_ERROR(
      store.Set(LastAttemptKey(rank), WireWriter().Number(number).Text(watch.identity()).bytes()));
  return StoreAttempt(store, rank, size, number, std::move(watch));
}

std::string StoreAttempt::KeyOf(const absl::AlphaNum& name) const {
  return absl::StrCat(Prefix(number_), round_, "/", name);
}

// Each rank sets its entry, and rank 0 joins them into a table that the others get. So the store
// serves a number of requests that is linear in the ranks.
absl::StatusOr<std::vector<std::string>> StoreAttempt::Gather(std::string_view own,
                                                              Deadline& deadline) {
  ++round_;
  WireWriter entry;
  entry.Number(kProtocolVersion).Number(size_).Text(watch_.identity()).Text(own);
  FUSECOMM_RETURN_IF_ERROR(store_.Set(KeyOf(rank_), entry.bytes()));
  if (rank_ == 0) {
    FUSECOMM_ASSIGN_OR_RETURN(const std::string entries, Collect(deadline));
    FUSECOMM_RETURN_IF_ERROR(store_.Set(KeyOf("table"), entries));
  }
  FUSECOMM_ASSIGN_OR_RETURN(const std::string table, Await(KeyOf("table"), deadline));
  std::vector<std::string> all;
  for (WireReader reader(table); !reader.done();) {
    watch_.AddPeer(static_cast<int>(all.size()), reader.Text());
    all.emplace_back(reader.Text());
  }
  FUSECOMM_RETURN_IF_ERROR(CheckPeer(0, kProtocolVersion, all.size(), rank_, size_));
  if (all[rank_] != own) return DuplicateRank(rank_);
  return all;
}

absl::StatusOr<std::string> StoreAttempt::Collect(Deadline& deadline) {
  WireWriter entries;
  for (int peer = 0; peer < size_; ++peer) {
    FUSECOMM_ASSIGN_OR_RETURN(const std::string entry, Await(KeyOf(peer), deadline));
    WireReader reader(entry);
    const uint64_t version = reader.Number();
    FUSECOMM_RETURN_IF_ERROR(CheckPeer(peer, version, reader.Number(), rank_, size_));
    const std::string_view identity = reader.Text();
    entries.Text(identity).Text(reader.Text());
  }
  return entries.bytes();
}

absl::StatusOr<std::string> StoreAttempt::Await(const std::string& key, Deadline& deadline) {
  constexpr std::chrono::milliseconds kLongestPause(20);
  for (Duration pause = std::chrono::microseconds(100); !deadline.passed();
       pause = std::min<Duration>(pause * 5 / 4, kLongestPause)) {
    // First, since a rank that has finished is gone too, but then the key is there.
    const absl::Status trouble = LookAround();
    if (is_superseded_) return trouble;
    FUSECOMM_ASSIGN_OR_RETURN(std::optional<std::string> value, store_.Get(key));
    if (value) return *std::move(value);
    FUSECOMM_RETURN_IF_ERROR(trouble);
    deadline.Sleep(pause);
  }
  std::vector<int> missing;
  for (int peer = 0; peer < size_; ++peer) {
    FUSECOMM_ASSIGN_OR_RETURN(const std::optional<std::string> entry, store_.Get(KeyOf(peer)));
    if (!entry) missing.push_back(peer);
  }
  if (missing.empty()) missing.push_back(0);
  return TimedOut("start-up through the store timed out: ", NameRanks(missing),
                  missing.size() == 1 ? " has" : " have", " not arrived");
}

// Often at first, when ranks overwrite each other's listing, and then seldom, to spare the store.
absl::Status StoreAttempt::LookAround() {
  if (Now() < next_look_) return absl::OkStatus();
  between_looks_ = std::min<Duration>(2 * between_looks_, kLongestBetweenLooks);
  next_look_ = Now() + between_looks_;
  FUSECOMM_RETURN_IF_ERROR(watch_.Announced());
  FUSECOMM_RETURN_IF_ERROR(watch_.Refresh());
  // A neighbour that has moved on looks dead, but has seen the mark before.
  const absl::Status death = watch_.CheckLocalPeers();
  if (all_present_) return death;
  FUSECOMM_ASSIGN_OR_RETURN(const std::optional<std::string> mark,
                            store_.Get(SupersededKey(number_)));
  is_superseded_ = mark.has_value();
  return is_superseded_ ? PeerLost("start-up: another rank has begun again") : death;
}

absl::Status StoreAttempt::Abandon(const absl::Status& failure) {
  const absl::Status reason = watch_.Announce(failure);
  // The store may live in rank 0, and the others must hear of the failure before it goes.
  if (rank_ == 0) std::this_thread::sleep_for(3 * kLongestBetweenLooks);
  return reason;
}

}  // namespace fusecomm
