#include "comm/bootstrap/join_listener.h"

#include <algorithm>

#include "absl/strings/str_split.h"
#include "comm/bootstrap/rendezvous_address.h"
#include "comm/core/numbers.h"
#include "comm/core/wire.h"
#include "comm/membership/job_ids.h"
#include "comm/membership/secret.h"

namespace fusecomm {
namespace {

absl::StatusOr<std::vector<HostPort>> AddressesOf(const JoinTerms& terms) {
  // A joiner gets the model, so it is never enough to have found the port.
  if (IsBlank(terms.secret))
    return Invalid("joining a running job needs FUSECOMM_SECRET, on both sides");
  std::vector<HostPort> addresses;
  for (const std::string_view text : absl::StrSplit(terms.addresses, ',', absl::SkipWhitespace())) {
    FUSECOMM_ASSIGN_OR_RETURN(HostPort address, ParseHostPort(text));
    addresses.push_back(std::move(address));
  }
  if (addresses.empty())
    return Invalid(
        "joining a running job needs a host:port, in FUSECOMM_RENDEZVOUS or FUSECOMM_JOIN");
  return addresses;
}

}  // namespace

absl::StatusOr<std::unique_ptr<JoinListener>> JoinListener::Open(JoinTerms terms) {
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<HostPort> addresses, AddressesOf(terms));
  const int port = addresses[0].port;
  const bool is_local =
      std::ranges::all_of(addresses, [](const HostPort& each) { return each.host == "127.0.0.1"; });
  FUSECOMM_ASSIGN_OR_RETURN(
      Descriptor listener,
      Listen(is_local ? LoopbackAddress(port) : WildcardAddress(port), /*shares_port=*/true));
  FUSECOMM_ASSIGN_OR_RETURN(Acceptor acceptor, AcceptorFor(std::move(listener), terms.secret, 0));
  return std::unique_ptr<JoinListener>(new JoinListener(std::move(terms), std::move(acceptor)));
}

absl::Status JoinListener::Check(const Hello& hello) const {
  if (hello.version != kProtocolVersion) {
    return Mismatch("the job has protocol version ", kProtocolVersion, ", and this process ",
                    hello.version, ". Use one fusecomm release");
  }
  if (hello.job_hash != MixHash(0, terms_.plan))
    return Mismatch("the job has another model or other options than this process");
  return WithContext("that is another job", CheckSameJob(OwnJobIds(), hello.job_ids));
}

bool JoinListener::HasJoiner() {
  for (auto& [socket, frame] : acceptor_.Advance()) {
    const Hello hello = Hello::Decode(frame);
    if (const absl::Status refusal = Check(hello); !refusal.ok()) {
      socket.TrySend(WireWriter().Status(refusal).bytes()).IgnoreError();
    } else if (joiners_.size() < kMaxStrangers) {
      joiners_.push_back({std::move(socket)});
      if (hello.rank < kMaxWorldSize) joiners_.back().replaces = static_cast<int>(hello.rank);
    }
  }
  std::erase_if(joiners_, [](Joiner& joiner) { return !joiner.socket.TryReceive(0).ok(); });
  return !joiners_.empty();
}

Joiner JoinListener::TakeJoiner() {
  Joiner joiner = std::move(joiners_.front());
  joiners_.pop_front();
  return joiner;
}

absl::StatusOr<FramedSocket> AskToJoin(const JoinTerms& terms, Deadline& deadline) {
  constexpr std::chrono::seconds kLongestAttempt(2);
  constexpr std::chrono::seconds kTimeToFindARank(5);
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<HostPort> hosts, AddressesOf(terms));
  const Hello hello{.rank = static_cast<uint64_t>(terms.replaces.value_or(kMaxWorldSize)),
                    .job_hash = MixHash(0, terms.plan),
                    .job_ids = OwnJobIds()};
  std::string unresolved;
  for (Deadline give_up(kTimeToFindARank); !give_up.passed();
       give_up.Sleep(std::chrono::milliseconds(50))) {
    std::vector<SocketAddress> addresses;
    for (const HostPort& host : hosts) {
      const auto resolved = ResolveAddress(host.host, host.port);
      if (resolved.ok()) addresses.insert(addresses.end(), resolved->begin(), resolved->end());
      if (!resolved.ok()) unresolved = absl::StrCat(" (", resolved.status().message(), ")");
    }
    for (const SocketAddress& address : addresses) {
      absl::StatusOr<Descriptor> connection = Connect(address, Now() + kLongestAttempt);
      if (!connection.ok()) continue;
      const Time connected = Now();
      absl::StatusOr<FramedSocket> socket =
          ProveSecret(*std::move(connection), address, terms.secret, deadline);
      if (socket.ok() && socket->Send(hello.Encode(), deadline).ok()) return socket;
      if (deadline.passed())
        return TimedOut("join: the job at ", address.text, " has not come to take in new ranks");
      if (!socket.ok() && !absl::IsUnavailable(socket.status()))
        return WithContext("join", socket.status());
      // The time spent waiting for that rank does not count.
      give_up = Deadline(give_up.at() - connected);
    }
  }
  return PeerLost("join: no rank listens at ", terms.addresses, unresolved);
}

}  // namespace fusecomm
