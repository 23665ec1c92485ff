#include "comm/bootstrap/death_watch.h"

#include <thread>

#include "comm/core/health.h"
#include "comm/core/numbers.h"
#include "comm/core/wire.h"
#include "comm/os/machine.h"
#include "comm/os/socket.h"

namespace fusecomm {
namespace {

absl::Status DuplicateRank(int rank) { return Mismatch("two processes claim to be rank ", rank); }

}  // namespace

DeathWatch::DeathWatch(Store& store, const std::string& prefix)
    : store_(store),
      host_(MixHash(0, SharingIdentity())),
      tokens_key_(absl::StrCat(prefix, "host/", absl::Hex(host_))),
      failure_key_(prefix + "failure") {}

absl::StatusOr<DeathWatch> DeathWatch::Join(Store& store, const std::string& prefix, int rank) {
  DeathWatch watch(store, prefix);
  const uint64_t token = watch.local_tokens_[rank] = RandomIdentity();
  watch.identity_ = WireWriter().Number(watch.host_).Number(token).bytes();
  FUSECOMM_ASSIGN_OR_RETURN(watch.liveness_socket_, Occupy(LivenessAddress(token)));
  FUSECOMM_RETURN_IF_ERROR(watch.Refresh());
  return watch;
}

absl::Status DeathWatch::RefuseDuplicate(Store& store, const std::string& prefix, int rank,
                                         std::string_view identity) {
  DeathWatch watch(store, prefix);
  watch.AddPeer(rank, identity);
  const auto other = watch.local_tokens_.find(rank);
  if (other == watch.local_tokens_.end() || IsVacant(LivenessAddress(other->second)))
    return absl::OkStatus();
  watch.Announce(DuplicateRank(rank)).IgnoreError();
  return DuplicateRank(rank);
}

void DeathWatch::AddPeer(int rank, std::string_view identity) {
  if (WireReader reader(identity); reader.Number() == host_)
    local_tokens_.emplace(rank, reader.Number());
}

// A store cannot append, so ranks may overwrite each other. Each puts back what it finds missing.
absl::Status DeathWatch::Refresh() {
  FUSECOMM_ASSIGN_OR_RETURN(const std::optional<std::string> value, store_.Get(tokens_key_));
  const std::string stored = value.value_or("");
  for (WireReader reader(stored); !reader.done();) {
    const auto rank = static_cast<int>(reader.Number());
    const uint64_t token = reader.Number();
    if (const auto [entry, added] = local_tokens_.emplace(rank, token);
        !added && entry->second != token) {
      return Announce(DuplicateRank(rank));
    }
  }
  WireWriter known;
  for (const auto& [rank, token] : local_tokens_) known.Number(rank).Number(token);
  return known.bytes() == stored ? absl::OkStatus() : store_.Set(tokens_key_, known.bytes());
}

absl::Status DeathWatch::CheckLocalPeers() const {
  for (const auto& [rank, token] : local_tokens_) {
    if (IsVacant(LivenessAddress(token))) {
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
  if (*earlier) return WireReader(**earlier).Status();
  store_.Set(failure_key_, WireWriter().Status(failure).bytes()).IgnoreError();
  return failure;
}

absl::Status DeathWatch::Announced() {
  FUSECOMM_ASSIGN_OR_RETURN(const std::optional<std::string> failure, store_.Get(failure_key_));
  return failure ? WireReader(*failure).Status() : absl::OkStatus();
}

}  // namespace fusecomm
