#include "comm/bootstrap/spoke.h"

#include <algorithm>

#include "comm/core/health.h"
#include "comm/membership/job_ids.h"
#include "comm/os/interfaces.h"

namespace fusecomm {
namespace {

using std::chrono::milliseconds;

// A spoke waits this much longer than the hub, whose verdict names the rank at fault.
constexpr milliseconds kVerdictTime(1500);
// How long a hub that was already listening may be out of reach.
constexpr std::chrono::seconds kLongestOutage(3);
constexpr size_t kFewestAttempts = 32;

}  // namespace

// A hub's thread ends with its process, which may be this one. Once it has noticed that a rank has
// left, it has sent the last table to all.
Spoke::~Spoke() {
  if (address_.is_rank_zero || !hub_.valid()) return;
  shutdown(hub_.stream().socket().get(), SHUT_WR);
  Deadline deadline(kVerdictTime);
  hub_.Receive(kMaxEntryBytes, deadline).IgnoreError();
}

std::string_view Spoke::HubName() const {
  return address_.is_rank_zero ? "rank 0" : "the process that made the unique id";
}

absl::StatusOr<std::vector<std::string>> Spoke::AllGather(std::string_view own,
                                                          Deadline& deadline) {
  const bool is_new = !hub_.valid();
  if (is_new) FUSECOMM_RETURN_IF_ERROR(Join(deadline));
  hub_.Send(own, deadline).IgnoreError();  // A hub that has closed may have said why.
  if (is_new) {
    FUSECOMM_ASSIGN_OR_RETURN(const std::vector<std::string> key, HearHub(1, deadline));
    FUSECOMM_RETURN_IF_ERROR(admission_.SetKey(key[0]));
  }
  return HearHub(size(), deadline);
}

absl::StatusOr<std::vector<std::string>> Spoke::HearHub(int entries, Deadline& deadline) {
  absl::StatusOr<std::string> table = hub_.Receive(size() * kMaxEntryBytes, deadline);
  if (Deadline verdict(kVerdictTime); absl::IsDeadlineExceeded(table.status()))
    table = hub_.Receive(size() * kMaxEntryBytes, verdict);
  if (table.ok()) return DecodeTable(*table, entries);
  if (address_.is_rank_zero && absl::IsUnavailable(table.status()))
    return PeerLost("start-up: ", DescribeDeparture(0, Departure::kVanished));
  return WithContext(absl::StrCat("start-up: ", HubName(), " at ", address_.text), table.status());
}

absl::StatusOr<FramedSocket> Spoke::TryToConnect(size_t attempt, Deadline& deadline) {
  constexpr std::chrono::seconds kLongestAttempt(5);
  const absl::StatusOr<std::vector<SocketAddress>> addresses = address_.resolve();
  if (!addresses.ok()) return PeerLost(addresses.status().message());
  const SocketAddress& address = (*addresses)[attempt % addresses->size()];
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor socket,
                            Connect(address, std::min(deadline.at(), Now() + kLongestAttempt)));
  return ProveSecret(std::move(socket), address, own_.secret, deadline);
}

// Rank 0 may start later than we do. Until then its name may not resolve, and a proxy before it
// may take our connection only to close it.
absl::Status Spoke::Join(Deadline& deadline) {
  constexpr milliseconds kLongestPause(50);
  Duration pause = milliseconds(1);
  const Time begun = Now();
  for (size_t attempt = 0;; ++attempt) {
    absl::StatusOr<FramedSocket> socket = TryToConnect(attempt, deadline);
    if (socket.ok()) {
      hub_ = *std::move(socket);
      break;
    }
    const absl::Status& failure = socket.status();
    if (absl::IsResourceExhausted(failure) || absl::IsFailedPrecondition(failure)) return failure;
    if (!address_.is_rank_zero &&
        (deadline.passed() || (attempt >= kFewestAttempts && Now() > begun + kLongestOutage))) {
      return PeerLost("start-up: the unique id has been used or has expired, or ", HubName(),
                      " has ended or cannot be reached (", failure.message(), ")");
    }
    if (deadline.passed()) {
      return TimedOut("start-up timed out: rank 0 has not arrived at ", address_.text, " (",
                      failure.message(), ")");
    }
    deadline.Sleep(pause);
    pause = std::min<Duration>(pause * 5 / 4, kLongestPause);
  }
  admission_.own_host = PublicHostOf(OwnAddressOf(hub_.stream().socket()));
  const Hello hello{.rank = static_cast<uint64_t>(rank()),
                    .size = static_cast<uint64_t>(size()),
                    .job_hash = MixHash(0, own_.job),
                    .milliseconds_left = static_cast<uint64_t>(
                        std::chrono::ceil<milliseconds>(deadline.left()).count()),
                    .job_ids = OwnJobIds()};
  hub_.Send(hello.Encode(), deadline).IgnoreError();  // Receiving reports it.
  return absl::OkStatus();
}

}  // namespace fusecomm
