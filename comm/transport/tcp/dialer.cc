#include "comm/transport/tcp/dialer.h"

#include <system_error>

#include "absl/strings/str_join.h"

namespace fusecomm::tcp {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kHeadStart(250);  // Of each address over the next.
constexpr milliseconds kTimeBetweenAttempts(200);
constexpr milliseconds kTimeToConnect(3000);  // The kernel itself would retry ever more seldom.
constexpr milliseconds kTimeForOtherAddresses(300);

}  // namespace

Dialer::Dialer(const std::vector<std::string>& hosts, int port, Endpoint endpoint,
               const Hello& hello)
    : endpoint_(std::move(endpoint)), hello_(hello.Encode()) {
  for (const std::string& host : hosts) {
    const absl::StatusOr<std::vector<SocketAddress>> resolved = ResolveAddress(host, port);
    if (resolved.ok())
      attempts_.push_back(
          {.address = resolved->front(), .restart_at = Now() + std::ssize(attempts_) * kHeadStart});
  }
}

void Dialer::Fail(Attempt& attempt, std::string reason, bool was_refused) {
  for (Attempt& other : attempts_) {
    if (other.failure.empty() && !other.connecting.valid()) other.restart_at = Now();
  }
  attempt = {.address = attempt.address,
             .restart_at = Now() + kTimeBetweenAttempts,
             .failure = std::move(reason),
             .was_refused = was_refused};
}

absl::Status Dialer::Advance(Attempt& attempt) {
  if (attempt.handshaking == nullptr) {
    int error = EINPROGRESS;
    if (attempt.connecting.valid()) error = ErrorOfConnecting(attempt.connecting.descriptor());
    if (error == EINPROGRESS && Now() >= attempt.restart_at) {
      absl::StatusOr<Descriptor> socket = StartConnecting(attempt.address, error);
      if (absl::IsResourceExhausted(socket.status())) return socket.status();
      if (!socket.ok()) error = EAFNOSUPPORT;
      if (socket.ok()) attempt.connecting = PrivateSocket(*std::move(socket));
      attempt.restart_at = Now() + kTimeToConnect;
    }
    if (error == EINPROGRESS) return absl::OkStatus();
    if (error != 0) {
      Fail(attempt, std::generic_category().message(error), error == ECONNREFUSED);
      return absl::OkStatus();
    }
    FUSECOMM_ASSIGN_OR_RETURN(
        attempt.handshaking,
        TlsStream::Client(std::move(attempt.connecting), endpoint_.name, endpoint_.key));
  }
  const absl::StatusOr<bool> is_complete = attempt.handshaking->Handshake();
  if (!is_complete.ok()) {
    const bool is_another = absl::IsPermissionDenied(is_complete.status());
    Fail(attempt, is_another ? "something else answers" : "the connection closed", is_another);
  } else if (*is_complete) {
    chosen_ = FramedSocket(std::move(attempt.handshaking));
    chosen_.TrySend(hello_).IgnoreError();  // Receiving reports it.
    // It is the right address, should there be need to try again.
    attempts_ = [address = attempt.address] {
      std::vector<Attempt> only;
      only.push_back({.address = address});
      return only;
    }();
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<TlsStream>> Dialer::HearReply() {
  const absl::StatusOr<std::optional<std::string>> reply = chosen_.TryReceive(kAccepted.size());
  if (reply.ok() && !reply->has_value()) return nullptr;
  if (reply.ok() && *reply == kAccepted) return chosen_.Release();
  if (reply.ok() && *reply == kLost) return PeerLost("the connection closed");
  chosen_ = {};
  attempts_[0].restart_at = Now() + (reply.ok() ? kTimeBetweenAttempts : milliseconds(10));
  return nullptr;
}

absl::StatusOr<std::unique_ptr<TlsStream>> Dialer::Advance() {
  for (size_t i = 0; i < attempts_.size() && !chosen_.valid(); ++i)
    FUSECOMM_RETURN_IF_ERROR(Advance(attempts_[i]));
  if (chosen_.valid()) return HearReply();
  if (std::ranges::all_of(attempts_, &Attempt::was_refused)) return PeerLost("it is refused");
  const auto may_be_the_peer = [](const Attempt& attempt) {
    return attempt.handshaking != nullptr && !attempt.was_refused;
  };
  if (!attempts_[0].was_refused || std::ranges::any_of(attempts_, may_be_the_peer)) {
    refused_since_.reset();
  } else if (!refused_since_) {
    refused_since_ = Now();
  } else if (Now() > *refused_since_ + kTimeForOtherAddresses) {
    return PeerLost("it is refused");
  }
  return nullptr;
}

Time Dialer::AddAwaited(std::vector<pollfd>& descriptors) const {
  if (chosen_.valid()) {
    descriptors.push_back(chosen_.awaited());
    return Time::max();
  }
  Time until = refused_since_ ? *refused_since_ + kTimeForOtherAddresses : Time::max();
  for (const Attempt& attempt : attempts_) {
    if (attempt.handshaking != nullptr) {
      descriptors.push_back(attempt.handshaking->awaited());
      continue;
    }
    if (attempt.connecting.valid())
      descriptors.push_back({.fd = attempt.connecting.fd(), .events = POLLOUT});
    until = std::min(until, attempt.restart_at);
  }
  return until;
}

std::string Dialer::DescribeAttempts() const {
  std::vector<std::string> each;
  for (const Attempt& attempt : attempts_) {
    if (chosen_.valid() || (attempt.handshaking != nullptr && attempt.failure.empty())) return "";
    each.push_back(absl::StrCat(attempt.address.text, ": ",
                                attempt.failure.empty() ? "no answer" : attempt.failure));
  }
  return absl::StrJoin(each, "; ");
}

}  // namespace fusecomm::tcp
