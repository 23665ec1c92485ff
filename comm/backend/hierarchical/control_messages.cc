#include "comm/backend/hierarchical/control_messages.h"

#include <cstring>

namespace fusecomm::hierarchical {
namespace {

using std::chrono::milliseconds;

// For what a departed peer sent last, which may arrive on another lane than the news of its end.
constexpr milliseconds kStragglerTime(100);
// How long a leaving rank waits for its peers to take what it sent.
constexpr milliseconds kLingerAfterFailure(300);
constexpr milliseconds kLingerAfterSuccess(5000);

}  // namespace

void ControlMessages::Send(int peer, const Header& header, std::span<const std::byte> rest,
                           ucx::Outstanding* outstanding) {
  worker_.SendJoined(peer, ucx::kControlChannel, std::as_bytes(std::span(&header, 1)), rest,
                     outstanding);
}

ucx::Outstanding& ControlMessages::Track(void* token, int peer, uint32_t id) {
  underway_.push_front({{.when_done = &arrived_}, token, peer, id});
  underway_.front().position = underway_.begin();
  return underway_.front();
}

void ControlMessages::Post(int peer, const Envelope& envelope, const std::byte* payload,
                           void* token) {
  const Header header{.topic = Topic::kMessage, .envelope = envelope};
  if (token == nullptr) return Send(peer, header);
  ucx::Outstanding& outstanding = Track(token);
  if (envelope.kind == Envelope::Kind::kBody) {
    Send(peer, header);
    worker_.Send(peer, ucx::BodyChannel(envelope.id), payload, envelope.bytes, outstanding);
  } else {
    Send(peer, header, {payload, envelope.bytes}, &outstanding);
  }
}

void ControlMessages::Handle(int peer, const Header& header, std::span<const std::byte> rest) {
  const Envelope& envelope = header.envelope;
  heard_from_[peer] = true;
  switch (header.topic) {
    case Topic::kWatching:
      return;
    case Topic::kMessage:
      if (envelope.kind != Envelope::Kind::kBody) {
        return listener_.Delivered(peer, envelope, rest.data());
      }
      return worker_.Recv(peer, ucx::BodyChannel(envelope.id),
                          listener_.BodyTarget(peer, envelope.id), envelope.bytes,
                          Track(nullptr, peer, envelope.id));
    case Topic::kLeaving:
      closed_at_[peer] = Now();
      return health_.Fail({static_cast<absl::StatusCode>(header.number),
                           {reinterpret_cast<const char*>(rest.data()), rest.size()}});
    case Topic::kStatus:
      return statuses_.push_back({peer, {reinterpret_cast<const char*>(rest.data()), rest.size()}});
    case Topic::kPing:
      return Send(peer, {.topic = Topic::kPong, .number = started_, .finished = finished_});
    case Topic::kPong:
      answers_[peer] = {.responsive = true, .started = header.number, .finished = header.finished};
  }
}

bool ControlMessages::Progress() {
  bool worked = false;
  while (const std::optional<ucx::Worker::ControlMessage> message = worker_.NextControlMessage()) {
    Header header;
    std::memcpy(&header, message->bytes.data(), sizeof(header));
    Handle(message->sender, header, message->bytes.subspan(sizeof(header)));
    worked = true;
  }
  for (const ucx::Outstanding* done : arrived_) {
    const auto& message = static_cast<const Underway&>(*done);
    message.token != nullptr ? listener_.Sent(message.token)
                             : listener_.BodyLanded(message.peer, message.id);
    underway_.erase(message.position);
    worked = true;
  }
  arrived_.clear();
  return worked;
}

void ControlMessages::Watch(int peer) {
  if (!worker_.ConnectionTo(peer).is_used()) Send(peer, {.topic = Topic::kWatching});
}

Departure ControlMessages::DepartureOf(int peer) const {
  const std::optional<Time> since =
      closed_at_[peer] ? closed_at_[peer] : worker_.ConnectionTo(peer).lost_at();
  if (!since || Now() < *since + kStragglerTime) return Departure::kNone;
  return closed_at_[peer] ? Departure::kClosed : Departure::kVanished;
}

void ControlMessages::Ping(int peer) {
  answers_[peer].responsive = false;
  Send(peer, {.topic = Topic::kPing});
}

Task ControlMessages::Leave(absl::Status reason) {
  const Header header{.topic = Topic::kLeaving, .number = static_cast<uint64_t>(reason.code())};
  for (int peer = 0; peer < static_cast<int>(closed_at_.size()); ++peer) {
    const bool listens = heard_from_[peer] && !closed_at_[peer];
    if (!worker_.ConnectionTo(peer).is_used() && !listens) continue;
    Send(peer, header, std::as_bytes(std::span(reason.message())));
    worker_.Flush(peer, flushes_);
  }
  const Time deadline = Now() + (reason.ok() ? kLingerAfterSuccess : kLingerAfterFailure);
  co_await Until([this, deadline] { return flushes_.count == 0 || Now() > deadline; });
  worker_.Close();
}

}  // namespace fusecomm::hierarchical
