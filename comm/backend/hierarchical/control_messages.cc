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

// A rank that is done says so behind its data.
Transport& ControlMessages::PathOf(const Header& header) const {
  const bool is_done = header.topic == Topic::kLeaving && header.number == 0;
  return header.topic == Topic::kMessage || is_done ? transport_ : transport_.side_path();
}

void ControlMessages::Send(int peer, const Header& header, std::span<const std::byte> rest,
                           Outstanding* outstanding) {
  PathOf(header).SendJoined(peer, kControlChannel, std::as_bytes(std::span(&header, 1)), rest,
                            outstanding);
}

Outstanding& ControlMessages::Track(void* token, int peer, uint32_t id) {
  underway_.push_front({{.when_done = &arrived_}, token, peer, id});
  underway_.front().position = underway_.begin();
  return underway_.front();
}

void ControlMessages::Post(int peer, const Envelope& envelope, const std::byte* payload,
                           void* token) {
  const Header header{.topic = Topic::kMessage, .envelope = envelope};
  if (token == nullptr) return Send(peer, header);
  Outstanding& outstanding = Track(token);
  if (envelope.kind == Envelope::Kind::kBody) {
    Send(peer, header);
    transport_.Send(peer, BodyChannel(envelope.id), payload, envelope.bytes, outstanding);
  } else {
    Send(peer, header, {payload, envelope.bytes}, &outstanding);
  }
}

bool ControlMessages::Handle(int peer, const Header& header, std::span<const std::byte> rest) {
  const Envelope& envelope = header.envelope;
  const std::string_view text(reinterpret_cast<const char*>(rest.data()), rest.size());
  switch (header.topic) {
    case Topic::kMessage:
      if (rest.size() != (envelope.kind == Envelope::Kind::kEager ? envelope.bytes : 0) ||
          !listener_.Expects(peer, envelope))
        return false;
      if (envelope.kind != Envelope::Kind::kBody) {
        listener_.Delivered(peer, envelope, rest.data());
        return true;
      }
      transport_.Recv(peer, BodyChannel(envelope.id), listener_.BodyTarget(peer, envelope.id),
                      envelope.bytes, Track(nullptr, peer, envelope.id));
      return true;
    case Topic::kLeaving:
      closed_at_[peer] = Now();
      has_left_for_good_[peer] = header.finished == 0;
      health_.Fail({static_cast<absl::StatusCode>(header.number & 0xff), text});
      return true;
    case Topic::kStatus:
      statuses_.push_back({peer, std::string(text)});
      return true;
    case Topic::kPing:
      Send(peer, {.topic = Topic::kPong, .number = started_, .finished = finished_});
      return true;
    case Topic::kPong:
      answers_[peer] = {.responsive = true, .started = header.number, .finished = header.finished};
      return true;
  }
  return false;
}

bool ControlMessages::Progress() {
  bool worked = false;
  while (const std::optional<Transport::ControlMessage> message = transport_.NextControlMessage()) {
    Header header;
    const bool has_header = message->bytes.size() >= sizeof(header);
    if (has_header) std::memcpy(&header, message->bytes.data(), sizeof(header));
    if (!has_header || !Handle(message->sender, header, message->bytes.subspan(sizeof(header))))
      health_.Fail(
          PeerLost("rank ", message->sender, " is cut off: a message of its is malformed"));
    worked = true;
  }
  for (const Outstanding* done : arrived_) {
    const auto& message = static_cast<const Underway&>(*done);
    message.token != nullptr ? listener_.Sent(message.token)
                             : listener_.BodyLanded(message.peer, message.id);
    underway_.erase(message.position);
    worked = true;
  }
  arrived_.clear();
  return worked;
}

Departure ControlMessages::DepartureOf(int peer) const {
  const std::optional<Time> since = closed_at_[peer] ? closed_at_[peer] : transport_.LostAt(peer);
  if (!since || Now() < *since + kStragglerTime) return Departure::kNone;
  return closed_at_[peer] ? Departure::kClosed : Departure::kVanished;
}

void ControlMessages::Ping(int peer) {
  answers_[peer].responsive = false;
  Send(peer, {.topic = Topic::kPing});
}

Task ControlMessages::Leave(absl::Status reason) {
  const Header header{.topic = Topic::kLeaving,
                      .number = static_cast<uint64_t>(reason.code()),
                      .finished = !reason.ok() || is_regrouping_ ? 1U : 0U};
  transport_.Progress();  // Takes the connections that have only just come.
  for (int peer = 0; peer < static_cast<int>(closed_at_.size()); ++peer) {
    if (!transport_.IsUsed(peer)) continue;
    Send(peer, header, std::as_bytes(std::span(reason.message())));
    PathOf(header).Flush(peer, flushes_);
  }
  const Time deadline = Now() + (reason.ok() ? kLingerAfterSuccess : kLingerAfterFailure);
  co_await Until([this, deadline] { return flushes_.count == 0 || Now() > deadline; });
  // A failure makes them leave too. Once they have, none of their later calls can succeed.
  for (int peer = 0; peer < static_cast<int>(closed_at_.size()) && !reason.ok(); ++peer) {
    co_await Until([this, peer, deadline] {
      return !transport_.IsUsed(peer) || closed_at_[peer] || transport_.LostAt(peer) ||
             Now() > deadline;
    });
  }
  transport_.Close();
}

}  // namespace fusecomm::hierarchical
