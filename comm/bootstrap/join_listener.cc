#include "comm/bootstrap/join_listener.h"

#include <algorithm>
#include <thread>

#include "absl/strings/str_split.h"
#include "comm/bootstrap/hello.h"
#include "comm/bootstrap/rendezvous_address.h"
#include "comm/core/numbers.h"
#include "comm/core/wire.h"

namespace fusecomm {
namespace {

absl::StatusOr<std::vector<HostPort>> AddressesOf(const JoinTerms& terms) {
  // A joiner gets the model, so it is never enough to have found the port.
  if (terms.secret.empty())
    return Invalid("joining a running job needs FUSECOMM_SECRET, on both sides");
  std::vector<HostPort> addresses;
  for (const std::string_view text : absl::StrSplit(terms.addresses, ',', absl::SkipWhitespace())) {
    FUSECOMM_ASSIGN_OR_RETURN(HostPort address, ParseHostPort(text));
    if (address.host == "localhost") address.host = "127.0.0.1";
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
  const bool is_local =
      std::ranges::all_of(addresses, [](const HostPort& each) { return each.host == "127.0.0.1"; });
  const char* const everywhere =
      addresses[0].host.find(':') == std::string::npos ? "0.0.0.0" : "::";
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<SocketAddress> own,
                            ResolveAddress(is_local ? "127.0.0.1" : everywhere, addresses[0].port));
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor listener, Listen(own[0], /*shares_port=*/true));
  return std::unique_ptr<JoinListener>(new JoinListener(std::move(terms), std::move(listener)));
}

bool JoinListener::Examine(Stranger& stranger) const {
  const absl::StatusOr<std::optional<std::string>> frame =
      stranger.socket.TryReceive(kMaxHelloBytes);
  if (!frame.ok() || !frame->has_value()) return frame.ok();
  const std::optional<Hello> hello =
      Hello::Decode(frame->value_or(""), terms_.secret, stranger.challenge);
  if (!hello) return false;
  absl::Status refusal;
  if (!hello->knows_secret) {
    refusal = Mismatch("FUSECOMM_SECRET differs from the job's");
  } else if (hello->version != kProtocolVersion) {
    refusal = Mismatch("the job has protocol version ", kProtocolVersion, ", and this process ",
                       hello->version, ". Use one fusecomm release");
  } else if (hello->job_hash != MixHash(0, terms_.plan)) {
    refusal = Mismatch("the job has another model or other options than this process");
  }
  stranger.is_trusted = refusal.ok();
  if (!refusal.ok())
    stranger.socket.Send(WireWriter().Status(refusal).bytes(), Now()).IgnoreError();
  return refusal.ok();
}

bool JoinListener::HasJoiner() {
  for (size_t i = 0; i < kMaxStrangers; ++i) {
    Descriptor accepted = Accept(listener_).value_or(Descriptor());
    if (!accepted.valid()) break;
    const Stranger& stranger =
        strangers_.emplace_back(FramedSocket(std::move(accepted)), NewChallenge());
    stranger.socket.Send(stranger.challenge, Now()).IgnoreError();
    if (strangers_.size() > kMaxStrangers) strangers_.pop_front();
  }
  for (Stranger& stranger : strangers_) {
    if (!Examine(stranger)) stranger.socket = {};
  }
  std::erase_if(strangers_, [](const Stranger& stranger) { return !stranger.socket.valid(); });
  return std::ranges::any_of(strangers_, &Stranger::is_trusted);
}

FramedSocket JoinListener::TakeJoiner() {
  const auto first = std::ranges::find_if(strangers_, &Stranger::is_trusted);
  FramedSocket socket = std::move(first->socket);
  strangers_.erase(first);
  return socket;
}

absl::StatusOr<FramedSocket> AskToJoin(const JoinTerms& terms, Time deadline) {
  constexpr std::chrono::seconds kLongestAttempt(2);
  constexpr std::chrono::seconds kTimeToFindARank(5);
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<HostPort> addresses, AddressesOf(terms));
  for (Time give_up = Now() + kTimeToFindARank; Now() < give_up;
       std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    for (const HostPort& address : addresses) {
      FUSECOMM_ASSIGN_OR_RETURN(const std::vector<SocketAddress> resolved,
                                ResolveAddress(address.host, address.port));
      absl::StatusOr<Descriptor> connection = Connect(resolved[0], Now() + kLongestAttempt);
      if (!connection.ok()) continue;
      FramedSocket socket(*std::move(connection));
      const absl::StatusOr<std::string> challenge = socket.Receive(kMaxHelloBytes, deadline);
      const Hello hello{.job_hash = MixHash(0, terms.plan)};
      if (challenge.ok() && socket.Send(hello.Encode(terms.secret, *challenge), deadline).ok())
        return socket;
      if (Now() >= deadline)
        return TimedOut("join: the job at ", resolved[0].text,
                        " has not come to take in new ranks");
      give_up = Now() + kTimeToFindARank;
    }
  }
  return PeerLost("join: no rank listens at ", terms.addresses);
}

}  // namespace fusecomm
