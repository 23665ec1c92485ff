#include "comm/groups/shrink.h"

#include <algorithm>
#include <map>
#include <thread>

#include "comm/bootstrap/store.h"
#include "comm/core/text.h"
#include "comm/core/wire.h"

namespace fusecomm {
namespace {

// Every survivor holds a copy of all that any has set.
class Survivors final : public Store {
 public:
  Survivors(OutOfBandChannel& channel, int rank, int size)
      : channel_(channel), rank_(rank), size_(size) {}

  // Each says that it is here. Once all have or are gone, the lowest of them lists the members.
  absl::StatusOr<std::vector<int>> Agree(Duration patience) {
    constexpr std::chrono::seconds kTimeForTheList(2);
    FUSECOMM_RETURN_IF_ERROR(Set(absl::StrCat("here/", rank_), ""));
    for (const Time deadline = Now() + patience;;
         std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      Collect();
      if (const auto list = values_.find("members"); list != values_.end())
        return Adopt(list->second);
      std::vector<int> here;
      std::vector<int> silent;
      for (int rank = 0; rank < size_; ++rank) {
        if (!channel_.IsGone(rank))
          (values_.contains(absl::StrCat("here/", rank)) ? here : silent).push_back(rank);
      }
      if (!silent.empty() && Now() < deadline) continue;
      // Silent ranks may be alive behind a partition, and only one side may go on.
      if (silent.size() > here.size() || (silent.size() == here.size() && silent[0] < here[0])) {
        return TimedOut("shrink: too few ranks have come to go on without ", NameRanks(silent));
      }
      if (here[0] == rank_) {
        WireWriter list;
        for (const int member : here) list.Number(member);
        FUSECOMM_RETURN_IF_ERROR(Set("members", list.bytes()));
      } else if (Now() > deadline + patience + kTimeForTheList) {
        return TimedOut("shrink: rank ", here[0], " has stopped answering");
      }
    }
  }

  absl::Status Set(const std::string& key, std::string_view value) override {
    return channel_.Broadcast(WireWriter().Text(prefix_ + key).Text(value).bytes());
  }

  absl::StatusOr<std::optional<std::string>> Get(const std::string& key) override {
    constexpr std::chrono::milliseconds kStragglerTime(500);
    Collect();
    if (const auto found = values_.find(prefix_ + key); found != values_.end())
      return found->second;
    const auto gone =
        std::ranges::find_if(members_, [this](int member) { return channel_.IsGone(member); });
    if (gone == members_.end()) return std::nullopt;
    loss_noticed_ = loss_noticed_.value_or(Now());
    if (Now() < *loss_noticed_ + kStragglerTime) return std::nullopt;
    return PeerLost("shrink: ", DescribeDeparture(*gone, Departure::kVanished));
  }

 private:
  void Collect() {
    for (const std::string& message : channel_.Collect()) {
      WireReader reader(message);
      const std::string_view key = reader.Text();
      values_.emplace(key, reader.Text());
    }
  }

  absl::StatusOr<std::vector<int>> Adopt(std::string_view list) {
    for (WireReader reader(list); !reader.done();)
      members_.push_back(static_cast<int>(reader.Number()));
    if (!std::ranges::binary_search(members_, rank_))
      return TimedOut("shrink: the others have gone on without rank ", rank_);
    prefix_ = absl::StrCat(MixHash(0, list), "/");  // Ranks with different lists must not meet.
    return members_;
  }

  OutOfBandChannel& channel_;
  const int rank_;
  const int size_;
  std::map<std::string, std::string> values_;
  std::vector<int> members_;
  std::string prefix_;
  std::optional<Time> loss_noticed_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Communicator>> Shrink(Communicator& failed, Duration patience,
                                                     const Settings& settings) {
  FUSECOMM_RETURN_IF_ERROR(failed.CheckProcess());
  FUSECOMM_ASSIGN_OR_RETURN(std::unique_ptr<OutOfBandChannel> channel,
                            failed.backends().TakeOutOfBandChannel());
  failed.Abort("it is shrinking");
  failed.Close().IgnoreError();
  Survivors survivors(*channel, failed.rank(), failed.size());
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<int> members, survivors.Agree(patience));
  const auto rank = static_cast<int>(std::ranges::find(members, failed.rank()) - members.begin());
  absl::StatusOr<std::shared_ptr<Communicator>> shrunk = Communicator::Create(
      failed.runtime(), *MakeStoreBootstrap(survivors, rank, static_cast<int>(members.size())),
      settings, [&] { channel->Deliver(members); });
  if (shrunk.ok()) failed.monitor().board().Withdraw();
  // A rank on another host that comes late must not take us for dead, and go on alone.
  if (shrunk.ok() && failed.topology().host_count() > 1)
    (*shrunk)->backends().Keep(std::move(channel));
  return shrunk;
}

}  // namespace fusecomm
