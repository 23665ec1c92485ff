#include "comm/transport/tcp/transport.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include <climits>

namespace fusecomm::tcp {
namespace {

// Silence is for the call's deadline to judge, so the kernel must never give up by itself. Its
// keepalives only keep firewalls from forgetting an idle connection, and bring a reset to light.
void OutlastOutages(const Descriptor& socket) {
  constexpr int kKeepaliveSeconds = 5;
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket.get(), level, option, &value, sizeof(value));
  };
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, INT_MAX / 2);
  set(IPPROTO_TCP, TCP_KEEPIDLE, kKeepaliveSeconds);
  set(IPPROTO_TCP, TCP_KEEPINTVL, kKeepaliveSeconds);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
}

bool IsAllAcknowledged(const Descriptor& socket) {
  int bytes = 0;
  return ioctl(socket.get(), SIOCOUTQ, &bytes) != 0 || bytes == 0;
}

}  // namespace

pollfd TcpTransport::Peer::awaited() const {
  if (stream == nullptr) return {.fd = -1};
  const int events =
      (receiver.is_full() ? 0 : POLLIN) | (sender.empty() || is_broken ? 0 : POLLOUT);
  return {.fd = stream->socket().get(), .events = static_cast<short>(events)};
}

TcpTransport::Peer& TcpTransport::Add(int peer) {
  if (!IsUsed(peer)) {
    auto added = std::make_unique<Peer>();
    added->rank = peer;
    active_.push_back(added.get());
    peers_[peer] = std::move(added);
  }
  return *peers_[peer];
}

TcpTransport::Peer& TcpTransport::Use(int peer) {
  if (IsUsed(peer)) [[likely]]
    return *peers_[peer];
  Peer& added = Add(peer);
  added.dialer.emplace(directory_->HostsOf(peer), directory_->addresses[peer].port,
                       endpoints_.OfRank(peer), Hello{static_cast<uint64_t>(directory_->rank)});
  return added;
}

// Both may have dialed. Whoever has yet to send its hello gives way, and otherwise the higher rank.
void TcpTransport::Answer(int rank, FramedSocket socket) {
  Peer& peer = Add(rank);
  const bool keeps_own = peer.stream != nullptr ||
                         (peer.dialer && peer.dialer->has_sent_hello() && directory_->rank < rank);
  const std::string_view reply = peer.lost_at ? kLost : keeps_own ? kCrossed : kAccepted;
  socket.TrySend(reply).IgnoreError();  // Reading reports it.
  if (reply == kAccepted) Open(peer, socket.Release());
}

bool TcpTransport::Dial(Peer& peer) {
  absl::StatusOr<std::unique_ptr<TlsStream>> stream = peer.dialer->Advance();
  if (stream.ok() && *stream == nullptr) return false;
  stream.ok() ? Open(peer, *std::move(stream)) : Lose(peer, stream.status());
  return true;
}

void TcpTransport::Open(Peer& peer, std::unique_ptr<TlsStream> stream) const {
  OutlastOutages(stream->socket());
  stream->BeginData(encrypt_);
  peer.dialer.reset();
  peer.stream = std::move(stream);
}

void TcpTransport::Lose(Peer& peer, const absl::Status& reason) {
  if (peer.lost_at) return;
  if (absl::IsDataLoss(reason)) {
    peer.fault = absl::StrCat("is cut off: data was changed on its way (", reason.message(), ")");
  } else if (!absl::IsUnavailable(reason)) {
    own_trouble_.Update(reason);
  }
  peer.lost_at = Now();
  peer.dialer.reset();
  peer.stream = nullptr;
}

bool TcpTransport::HasAnswered(int peer) const {
  return IsOpen(peer) ||
         (IsUsed(peer) && peers_[peer]->dialer && peers_[peer]->dialer->has_sent_hello());
}

std::string TcpTransport::FaultOf(int peer) const {
  if (!IsUsed(peer)) return "";
  if (!peers_[peer]->dialer) return peers_[peer]->fault;
  const std::string attempts = peers_[peer]->dialer->DescribeAttempts();
  if (attempts.empty()) return "";
  return absl::StrCat("cannot be reached (", attempts,
                      "; check the network, FUSECOMM_INTERFACE, and that firewalls let through "
                      "FUSECOMM_PORT_RANGE)");
}

absl::Status TcpTransport::CheckOwnResources() const {
  return own_trouble_.ok() ? CheckSpareDescriptors(1) : own_trouble_;
}

bool TcpTransport::CollectiveNeeds(int peer) const {
  return IsUsed(peer) && peers_[peer]->sender.collective_transfers() +
                                 peers_[peer]->receiver.collective_transfers() >
                             0;
}

void TcpTransport::Recv(int peer, Channel channel, std::byte* data, size_t bytes,
                        Outstanding& outstanding) {
  if (bytes == 0) return;
  Peer& source = Use(peer);
  if (const absl::Status status = source.receiver.Post(channel, {data, bytes}, outstanding);
      !status.ok())
    Lose(source, status);
}

void TcpTransport::SendJoined(int peer, Channel channel, std::span<const std::byte> head,
                              std::span<const std::byte> rest, Outstanding* outstanding) {
  Peer& target = Use(peer);
  if (target.lost_at && outstanding == nullptr) return;
  const bool was_idle = target.sender.empty();
  sent_bytes_ += head.size() + rest.size();
  target.sender.Add(channel, head, rest, outstanding);
  if (was_idle) Write(target);
}

void TcpTransport::Flush(int peer, Outstanding& outstanding) {
  if (!IsUsed(peer) || peers_[peer]->lost_at) return;
  ++outstanding.count;
  peers_[peer]->flushes.push_back(&outstanding);
}

std::optional<Transport::ControlMessage> TcpTransport::NextControlMessage() {
  if (control_messages_.empty()) return std::nullopt;
  const int sender = control_messages_.front().first;
  last_control_message_ = std::move(control_messages_.front().second);
  control_messages_.pop_front();
  return ControlMessage{sender, last_control_message_};
}

bool TcpTransport::Write(Peer& peer) {
  if (peer.stream == nullptr || peer.sender.empty() || peer.is_broken) return false;
  const absl::StatusOr<bool> worked = peer.sender.Write(*peer.stream);
  if (worked.ok()) return *worked;
  peer.is_broken = peer.may_have_more = true;
  if (!absl::IsUnavailable(worked.status())) Lose(peer, worked.status());
  return true;
}

bool TcpTransport::Read(Peer& peer) {
  const absl::StatusOr<bool> worked =
      peer.receiver.Read([&](std::span<std::byte> target) { return peer.stream->Read(target); },
                         [&](std::vector<std::byte> message) {
                           control_messages_.emplace_back(peer.rank, std::move(message));
                         });
  if (!worked.ok()) Lose(peer, worked.status());
  return peer.may_have_more = worked.value_or(true);
}

bool TcpTransport::Advance(Peer& peer, bool may_be_ready) try {
  bool worked = peer.dialer && Dial(peer);
  if (may_be_ready) worked |= Write(peer);
  if (peer.stream != nullptr && (may_be_ready || peer.may_have_more) &&
      (!peer.receiver.is_full() || peer.is_broken))
    worked |= Read(peer);
  if (!peer.flushes.empty() && (peer.lost_at || (peer.stream != nullptr && peer.sender.empty() &&
                                                 IsAllAcknowledged(peer.stream->socket()))))
      [[unlikely]] {
    for (Outstanding* flush : std::exchange(peer.flushes, {})) flush->NoteSuccess();
    return true;
  }
  return worked;
} catch (const std::bad_alloc&) {
  Lose(peer, ErrnoError("keep a message", ENOMEM));
  return true;
}

bool TcpTransport::Progress() {
  // Up to this many connections, trying each takes no longer than asking which are ready.
  constexpr size_t kMostTriedBlindly = 2;
  bool worked = inbox_->has_connections();
  if (worked) [[unlikely]] {
    for (auto& [rank, socket] : inbox_->TakeConnections()) Answer(rank, std::move(socket));
  }
  const bool asks = active_.size() > kMostTriedBlindly;
  if (asks) {
    polled_.resize(active_.size());
    std::ranges::transform(active_, polled_.begin(), &Peer::awaited);
    poll(polled_.data(), polled_.size(), 0);
  }
  for (size_t i = 0; i < active_.size(); ++i)
    worked |= Advance(*active_[i], !asks || polled_[i].revents != 0);
  std::erase_if(active_, [](const Peer* peer) { return peer->lost_at.has_value(); });
  return worked;
}

absl::StatusOr<Time> TcpTransport::PrepareToSleep(std::vector<pollfd>& descriptors) {
  // No event tells of an acknowledgement.
  constexpr std::chrono::milliseconds kTimeBetweenLooks(1);
  Time until = Time::max();
  for (const Peer* peer : active_) {
    if (peer->dialer) until = std::min(until, peer->dialer->AddAwaited(descriptors));
    if (const pollfd awaited = peer->awaited(); awaited.events != 0) descriptors.push_back(awaited);
    if (!peer->flushes.empty()) until = std::min(until, Now() + kTimeBetweenLooks);
  }
  return until;
}

void TcpTransport::Close() {
  inbox_ = nullptr;
  for (Peer* peer : std::exchange(active_, {})) {
    peer->dialer.reset();
    peer->stream = nullptr;
  }
}

}  // namespace fusecomm::tcp
