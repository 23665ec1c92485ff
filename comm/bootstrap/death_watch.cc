#include "comm/bootstrap/death_watch.h"

#include <thread>

#include "comm/core/health.h"
#include "comm/core/numbers.h"
#include "comm/core/wire.h"
#include "comm/os/machine.h"
#include "comm/os/processes.h"
#include "comm/os/socket.h"

namespace fusecomm {
namespace {

uint64_t WallTime() { return std::chrono::system_clock::now().time_since_epoch().count(); }

}  // namespace

absl::Status DuplicateRank(int rank) { return Mismatch("two processes claim to be rank ", rank); }

DeathWatch::DeathWatch(Store& store, const std::string& prefix)
    : store_(store),
      host_(MixHash(0, SharingIdentity())),
      neighbours_key_(absl::StrCat(prefix, "host/", absl::Hex(host_))),
      failure_key_(prefix + "failure") {}

absl::StatusOr<DeathWatch> DeathWatch::Join(Store& store, const std::string& prefix, int rank) {
  DeathWatch watch(store, prefix);
  const Neighbour own = watch.neighbours_[rank] = {RandomIdentity(), WallTime()};
  watch.identity_ =
      WireWriter().Number(watch.host_).Number(own.token).Number(own.listed_at).bytes();
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor socket, Occupy(LivenessAddress(own.token)));
  watch.liveness_socket_ = PrivateSocket(std::move(socket));
  FUSECOMM_RETURN_IF_ERROR(watch.Refresh());
  return watch;
}

// Clocks that differ between hosts cost one more restart, or a wait for the deadline.
absl::StatusOr<bool> DeathWatch::IsFromEarlierLaunch(Store& store, const std::string& prefix) {
  const DeathWatch watch(store, prefix);
  const uint64_t start = StartOfThisProcess().time_since_epoch().count();
  FUSECOMM_ASSIGN_OR_RETURN(const std::optional<std::string> failure,
                            store.Get(watch.failure_key_));
  if (failure) {
    WireReader reader(*failure);
    reader.Status().IgnoreError();
    return reader.Number() < start;
  }
  FUSECOMM_ASSIGN_OR_RETURN(const std::optional<std::string> value,
                            store.Get(watch.neighbours_key_));
  const std::string stored = value.value_or("");
  for (WireReader reader(stored); !reader.done();) {
    reader.Number();
    const Neighbour neighbour{reader.Number(), reader.Number()};
    if (neighbour.listed_at < start && IsVacant(LivenessAddress(neighbour.token))) return true;
  }
  return false;
}

absl::Status DeathWatch::RefuseDuplicate(Store& store, const std::string& prefix, int rank,
                                         std::string_view identity) {
  DeathWatch watch(store, prefix);
  watch.AddPeer(rank, identity);
  const auto other = watch.neighbours_.find(rank);
  if (other == watch.neighbours_.end() || IsVacant(LivenessAddress(other->second.token)))
    return absl::OkStatus();
  watch.Announce(DuplicateRank(rank)).IgnoreError();
  return DuplicateRank(rank);
}

void DeathWatch::AddPeer(int rank, std::string_view identity) {
  if (WireReader reader(identity); reader.Number() == host_)
    neighbours_.emplace(rank, Neighbour{reader.Number(), reader.Number()});
}

// A store cannot append, so ranks may overwrite each other. Each puts back what it finds missing.
absl::Status DeathWatch::Refresh() {
  FUSECOMM_ASSIGN_OR_RETURN(const std::optional<std::string> value, store_.Get(neighbours_key_));
  const std::string stored = value.value_or("");
  for (WireReader reader(stored); !reader.done();) {
    const auto rank = static_cast<int>(reader.Number());
    const Neighbour listed{reader.Number(), reader.Number()};
    if (neighbours_.emplace(rank, listed).first->second.token != listed.token)
      return Announce(DuplicateRank(rank));
  }
  WireWriter known;
  for (const auto& [rank, each] : neighbours_)
    known.Number(rank).Number(each.token).Number(each.listed_at);
  return known.bytes() == stored ? absl::OkStatus() : store_.Set(neighbours_key_, known.bytes());
}

absl::Status DeathWatch::CheckLocalPeers() const {
  for (const auto& [rank, neighbour] : neighbours_) {
    if (IsVacant(LivenessAddress(neighbour.token))) {
      return PeerLost("start-up: ", DescribeDeparture(rank, Departure::kVanished));
    }
  }
  return absl::OkStatus();
}

absl::Status DeathWatch::Announce(const absl::Status& failure) {
  const absl::StatusOr<std::optional<std::string>> earlier = store_.Get(failure_key_);
  if (!earlier.ok()) {
    // A store dies with the rank that it lives in, though its sockets may close a moment earlier.
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    const absl::Status death = CheckLocalPeers();
    return death.ok() ? failure : death;
  }
  if (*earlier) {
    const absl::Status announced = WireReader(**earlier).Status();
    return announced.ok() ? failure : announced;
  }
  store_.Set(failure_key_, WireWriter().Status(failure).Number(WallTime()).bytes()).IgnoreError();
  return failure;
}

absl::Status DeathWatch::Announced() {
  FUSECOMM_ASSIGN_OR_RETURN(const std::optional<std::string> failure, store_.Get(failure_key_));
  return failure ? WireReader(*failure).Status() : absl::OkStatus();
}

}  // namespace fusecomm
