#include "comm/queue/tag_matcher.h"

#include <algorithm>

#include "comm/memory/host/copy.h"

namespace fusecomm {
namespace {

bool Accepts(const Message& recv, int peer, const Envelope& envelope) {
  return recv.tag == envelope.tag && (recv.peer == peer || recv.peer == kAnySource);
}

auto FindOffer(std::deque<Operation::Transfer*>& transfers, int peer, uint32_t id) {
  return std::ranges::find_if(transfers, [&](const Operation::Transfer* transfer) {
    return transfer->id == id && transfer->message.peer == peer;
  });
}

template <typename Position>
Operation::Transfer& Take(std::deque<Operation::Transfer*>& transfers, const Position& position) {
  Operation::Transfer& taken = **position;
  if (position == transfers.begin()) {
    transfers.pop_front();  // Much faster, and the usual case.
  } else {
    transfers.erase(position);
  }
  return taken;
}

}  // namespace

void TagMatcher::Post(Operation& batch) {
  batch.unfinished_transfers = batch.transfers.size();
  if (batch.transfers.empty()) finished_.push_back(&batch);
  for (Transfer& transfer : batch.transfers) {
    transfer.owner = &batch;
    if (transfer.message.is_send) {
      PostSend(transfer);
    } else {
      PostRecv(transfer);
    }
  }
}

void TagMatcher::PostSend(Transfer& send) {
  const Message& message = send.message;
  Link& link = *backend_->LinkTo(message.peer);
  if (message.bytes() <= kEagerMessageBytes) {
    return link.Post(message.peer, {Envelope::Kind::kEager, 0, message.tag, message.bytes()},
                     static_cast<const std::byte*>(message.data), &send);
  }
  send.id = next_id_++;
  offered_.push_back(&send);
  link.Post(message.peer, {Envelope::Kind::kOffer, send.id, message.tag, message.bytes()}, nullptr,
            nullptr);
}

void TagMatcher::PostRecv(Transfer& recv) {
  const auto unexpected = std::ranges::find_if(unexpected_, [&](const Unexpected& message) {
    return Accepts(recv.message, message.peer, message.envelope);
  });
  if (unexpected == unexpected_.end()) return unmatched_.push_back(&recv);
  Match(recv, unexpected->peer, unexpected->envelope, unexpected->payload.data());
  unexpected_.erase(unexpected);
}

void TagMatcher::Delivered(int peer, const Envelope& envelope, const std::byte* payload) {
  if (envelope.kind == Envelope::Kind::kAccept) {
    Transfer& send = Take(offered_, FindOffer(offered_, peer, envelope.id));
    return backend_->LinkTo(peer)->Post(
        peer, {Envelope::Kind::kBody, send.id, send.message.tag, send.message.bytes()},
        static_cast<const std::byte*>(send.message.data), &send);
  }
  const auto recv = std::ranges::find_if(
      unmatched_, [&](const Transfer* posted) { return Accepts(posted->message, peer, envelope); });
  if (recv != unmatched_.end()) return Match(Take(unmatched_, recv), peer, envelope, payload);
  unexpected_.push_back({peer, envelope, {payload, payload + envelope.payload_bytes()}});
}

void TagMatcher::Match(Transfer& recv, int peer, const Envelope& envelope,
                       const std::byte* payload) {
  Message& message = recv.message;
  message.peer = peer;
  if (envelope.bytes > message.bytes()) {
    return health_.Fail(Mismatch("rank ", peer, " sends ", envelope.bytes, " bytes to rank ", rank_,
                                 ", whose ", Describe(message), " has room for ", message.bytes()));
  }
  if (message.receipt != nullptr) *message.receipt = {.bytes = envelope.bytes, .source = peer};
  if (envelope.kind == Envelope::Kind::kEager) {
    kernels::Copy(static_cast<std::byte*>(message.data), payload, envelope.bytes);
    return Complete(recv);
  }
  recv.id = envelope.id;
  accepted_.push_back(&recv);
  backend_->LinkTo(peer)->Post(peer, {Envelope::Kind::kAccept, envelope.id, 0, 0}, nullptr,
                               nullptr);
}

std::byte* TagMatcher::BodyTarget(int peer, uint32_t id) {
  return static_cast<std::byte*>((*FindOffer(accepted_, peer, id))->message.data);
}

void TagMatcher::BodyLanded(int peer, uint32_t id) {
  Complete(Take(accepted_, FindOffer(accepted_, peer, id)));
}

void TagMatcher::Complete(Transfer& transfer) {
  transfer.done = true;
  if (--transfer.owner->unfinished_transfers == 0) finished_.push_back(transfer.owner);
}

void TagMatcher::Clear() {
  unmatched_.clear();
  unexpected_.clear();
  offered_.clear();
  accepted_.clear();
  finished_.clear();
}

}  // namespace fusecomm
