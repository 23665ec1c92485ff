#include "comm/bootstrap/store.h"

#include <thread>

#include "comm/bootstrap/death_watch.h"
#include "comm/core/text.h"
#include "comm/core/wire.h"

namespace fusecomm {
namespace {

constexpr std::chrono::milliseconds kLongestBetweenLooks(100);

// In a round, each rank sets its entry, and rank 0 joins them into a table that the others get. So
// the store serves a number of requests that is linear in the ranks.
class StoreBootstrap final : public Bootstrap {
 public:
  StoreBootstrap(Store& store, int rank, int size) : Bootstrap(rank, size), store_(store) {}

 private:
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own, Time deadline) override {
    if (++round_ == 1) FUSECOMM_RETURN_IF_ERROR(Join());
    absl::StatusOr<std::vector<std::string>> all = Exchange(own, deadline);
    if (all.ok()) return all;
    const absl::Status failure = watch_->Announce(all.status());
    // The store may live in rank 0, and the others must hear of the failure before it goes.
    if (rank() == 0) std::this_thread::sleep_for(3 * kLongestBetweenLooks);
    return failure;
  }

  // Keys of earlier communicators stay in the store, so each attempt has its own.
  absl::Status Join() {
    const std::string key = absl::StrCat("fusecomm/attempts/", rank());
    FUSECOMM_ASSIGN_OR_RETURN(const std::optional<std::string> earlier, store_.Get(key));
    if (earlier) {
      WireReader reader(*earlier);
      attempt_ = reader.Number();
      FUSECOMM_RETURN_IF_ERROR(
          DeathWatch::RefuseDuplicate(store_, Prefix(), rank(), reader.Text()));
    }
    ++attempt_;
    FUSECOMM_ASSIGN_OR_RETURN(DeathWatch watch, DeathWatch::Join(store_, Prefix(), rank()));
    watch_.emplace(std::move(watch));
    return store_.Set(key, WireWriter().Number(attempt_).Text(watch_->identity()).bytes());
  }

  absl::StatusOr<std::vector<std::string>> Exchange(std::string_view own, Time deadline) {
    WireWriter entry;
    entry.Number(kProtocolVersion).Number(size()).Text(watch_->identity()).Text(own);
    FUSECOMM_RETURN_IF_ERROR(store_.Set(Key(rank()), entry.bytes()));
    if (rank() == 0) {
      FUSECOMM_ASSIGN_OR_RETURN(const std::string entries, Collect(deadline));
      FUSECOMM_RETURN_IF_ERROR(store_.Set(Key("table"), entries));
    }
    FUSECOMM_ASSIGN_OR_RETURN(const std::string table, Await(Key("table"), deadline));
    std::vector<std::string> all;
    for (WireReader reader(table); !reader.done();) {
      watch_->AddPeer(static_cast<int>(all.size()), reader.Text());
      all.emplace_back(reader.Text());
    }
    FUSECOMM_RETURN_IF_ERROR(CheckPeer(0, kProtocolVersion, all.size()));
    return all;
  }

  absl::StatusOr<std::string> Collect(Time deadline) {
    WireWriter entries;
    for (int peer = 0; peer < size(); ++peer) {
      FUSECOMM_ASSIGN_OR_RETURN(const std::string entry, Await(Key(peer), deadline));
      WireReader reader(entry);
      const uint64_t version = reader.Number();
      FUSECOMM_RETURN_IF_ERROR(CheckPeer(peer, version, reader.Number()));
      const std::string_view identity = reader.Text();
      entries.Text(identity).Text(reader.Text());
    }
    return entries.bytes();
  }

  absl::StatusOr<std::string> Await(const std::string& key, Time deadline) {
    constexpr std::chrono::milliseconds kLongestPause(20);
    for (Duration pause = std::chrono::microseconds(100); Now() < deadline;
         pause = std::min<Duration>(pause * 5 / 4, kLongestPause)) {
      // First, since a rank that has finished is gone too, but then the key is there.
      const absl::Status trouble = LookAround();
      FUSECOMM_ASSIGN_OR_RETURN(std::optional<std::string> value, store_.Get(key));
      if (value) return *std::move(value);
      FUSECOMM_RETURN_IF_ERROR(trouble);
      std::this_thread::sleep_for(pause);
    }
    std::vector<int> missing;
    for (int peer = 0; peer < size(); ++peer) {
      FUSECOMM_ASSIGN_OR_RETURN(const std::optional<std::string> entry, store_.Get(Key(peer)));
      if (!entry) missing.push_back(peer);
    }
    if (missing.empty()) missing.push_back(0);
    return TimedOut("start-up through the store timed out: ", NameRanks(missing),
                    missing.size() == 1 ? " has" : " have", " not arrived");
  }

  // Often at first, when ranks overwrite each other's listing, and then seldom, to spare the store.
  absl::Status LookAround() {
    if (Now() < next_look_) return absl::OkStatus();
    between_looks_ = std::min<Duration>(2 * between_looks_, kLongestBetweenLooks);
    next_look_ = Now() + between_looks_;
    FUSECOMM_RETURN_IF_ERROR(watch_->Announced());
    FUSECOMM_RETURN_IF_ERROR(watch_->Refresh());
    return watch_->CheckLocalPeers();
  }

  std::string Prefix() const { return absl::StrCat("fusecomm/", attempt_, "/"); }
  std::string Key(const absl::AlphaNum& name) const {
    return absl::StrCat(Prefix(), round_, "/", name);
  }

  Store& store_;
  uint64_t attempt_ = 0;
  int round_ = 0;
  std::optional<DeathWatch> watch_;
  Time next_look_;
  Duration between_looks_ = std::chrono::microseconds(500);
};

}  // namespace

std::unique_ptr<Bootstrap> MakeStoreBootstrap(Store& store, int rank, int size) {
  return std::make_unique<StoreBootstrap>(store, rank, size);
}

}  // namespace fusecomm
