#include "comm/bootstrap/store.h"

#include <thread>

#include "comm/core/text.h"
#include "comm/core/wire.h"

namespace fusecomm {
namespace {

// In a round, each rank sets its entry, and rank 0 joins them into a table that the others get. So
// the store serves a number of requests that is linear in the ranks.
class StoreBootstrap final : public Bootstrap {
 public:
  StoreBootstrap(Store& store, int rank, int size) : Bootstrap(rank, size), store_(store) {}

 private:
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own, Time deadline) override {
    if (++round_ == 1) FUSECOMM_RETURN_IF_ERROR(CountAttempt());
    FUSECOMM_RETURN_IF_ERROR(store_.Set(
        Key(rank()), WireWriter().Number(kProtocolVersion).Number(size()).Text(own).bytes()));
    if (rank() == 0) {
      const absl::StatusOr<std::string> entries = Collect(deadline);
      FUSECOMM_RETURN_IF_ERROR(store_.Set(
          Key("table"), WireWriter().Status(entries.status()).bytes() + entries.value_or("")));
    }
    FUSECOMM_ASSIGN_OR_RETURN(const std::string table, Await(Key("table"), deadline));
    WireReader reader(table);
    FUSECOMM_RETURN_IF_ERROR(reader.Status());
    std::vector<std::string> all;
    while (!reader.done()) all.emplace_back(reader.Text());
    FUSECOMM_RETURN_IF_ERROR(CheckPeer(0, kProtocolVersion, all.size()));
    return all;
  }

  // Keys of earlier communicators stay in the store, so each attempt has its own.
  absl::Status CountAttempt() {
    const std::string key = absl::StrCat("fusecomm/attempts/", rank());
    FUSECOMM_ASSIGN_OR_RETURN(const std::optional<std::string> earlier, store_.Get(key));
    attempt_ = WireReader(earlier.value_or("")).Number() + 1;
    return store_.Set(key, WireWriter().Number(attempt_).bytes());
  }

  absl::StatusOr<std::string> Collect(Time deadline) {
    WireWriter entries;
    for (int peer = 0; peer < size(); ++peer) {
      FUSECOMM_ASSIGN_OR_RETURN(const std::string entry, Await(Key(peer), deadline));
      WireReader reader(entry);
      const uint64_t version = reader.Number();
      FUSECOMM_RETURN_IF_ERROR(CheckPeer(peer, version, reader.Number()));
      entries.Text(reader.Text());
    }
    return entries.bytes();
  }

  absl::StatusOr<std::string> Await(const std::string& key, Time deadline) {
    constexpr std::chrono::milliseconds kLongestPause(20);
    for (Duration pause = std::chrono::microseconds(100); Now() < deadline;
         pause = std::min<Duration>(pause * 5 / 4, kLongestPause)) {
      FUSECOMM_ASSIGN_OR_RETURN(std::optional<std::string> value, store_.Get(key));
      if (value) return *std::move(value);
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

  std::string Key(const absl::AlphaNum& name) const {
    return absl::StrCat("fusecomm/", attempt_, "/", round_, "/", name);
  }

  Store& store_;
  uint64_t attempt_ = 0;
  int round_ = 0;
};

}  // namespace

std::unique_ptr<Bootstrap> MakeStoreBootstrap(Store& store, int rank, int size) {
  return std::make_unique<StoreBootstrap>(store, rank, size);
}

}  // namespace fusecomm
