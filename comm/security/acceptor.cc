#include "comm/security/acceptor.h"

#include "comm/os/socket.h"

namespace fusecomm {
namespace {

// For each step of a handshake. A rank that was slower connects again.
constexpr std::chrono::seconds kTimeToAnswer(10);

}  // namespace

absl::StatusOr<bool> Acceptor::AcceptOne() {
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor accepted, Accept(listener_.descriptor()));
  if (!accepted.valid()) return false;
  SendAll(accepted, greeting_, Now()).IgnoreError();
  FUSECOMM_ASSIGN_OR_RETURN(std::unique_ptr<TlsStream> stream,
                            TlsStream::Server(PrivateSocket(std::move(accepted)), lookup_));
  strangers_.push_back({FramedSocket(std::move(stream)), Now()});
  return true;
}

bool Acceptor::Examine(Stranger& stranger, std::vector<Admitted>& admitted) {
  TlsStream& stream = stranger.socket.stream();
  if (!stranger.has_proved_key) {
    const bool had_answered = stream.has_answered();
    const absl::StatusOr<bool> is_complete = stream.Handshake();
    if (absl::IsPermissionDenied(is_complete.status()) && !stream.key_name().empty()) ++refused_;
    if (!is_complete.ok()) return false;
    stranger.has_proved_key = *is_complete;
    if (*is_complete || stream.has_answered() != had_answered) stranger.since = Now();
  }
  if (stranger.has_proved_key) {
    absl::StatusOr<std::optional<std::string>> hello = stranger.socket.TryReceive(kMaxHelloBytes);
    if (!hello.ok()) return false;
    if (hello->has_value()) {
      admitted.push_back({std::move(stranger.socket), **std::move(hello)});
      return false;
    }
  }
  return Now() < stranger.since + kTimeToAnswer;
}

std::vector<Acceptor::Admitted> Acceptor::Advance() {
  std::vector<Admitted> admitted;
  std::vector<pollfd> watched;
  for (const Stranger& stranger : strangers_) watched.push_back(stranger.socket.awaited());
  PollUntil(watched, Time());
  strangers_.remove_if([&, next = watched.begin()](Stranger& stranger) mutable {
    const bool has_news = (next++)->revents != 0;
    return has_news ? !Examine(stranger, admitted) : Now() >= stranger.since + kTimeToAnswer;
  });
  // Only some at a time, so that a flood cannot push out a rank before it has had its turn.
  for (size_t i = 0; i < kMaxStrangers / 4; ++i) {
    const absl::StatusOr<bool> accepted = AcceptOne();
    trouble_ = accepted.status();
    if (!accepted.value_or(false)) break;
    if (!Examine(strangers_.back(), admitted)) strangers_.pop_back();
    if (strangers_.size() <= capacity_) continue;
    strangers_.erase(std::ranges::min_element(strangers_, {}, [](const Stranger& stranger) {
      return stranger.has_proved_key || stranger.socket.stream().has_answered();
    }));
  }
  return admitted;
}

void Acceptor::AddAwaited(std::vector<pollfd>& descriptors) const {
  if (trouble_.ok()) descriptors.push_back({.fd = listener_.fd(), .events = POLLIN});
  for (const Stranger& stranger : strangers_) descriptors.push_back(stranger.socket.awaited());
}

}  // namespace fusecomm
