#include "comm/queue/tag_matcher.h"

#include "comm/memory/host/copy.h"

namespace fusecomm {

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

bool TagMatcher::Withdraw(Operation& batch) {
  if (batch.transfers.empty() || std::ranges::any_of(batch.transfers, &Transfer::matched))
    return false;
  for (Transfer& recv : batch.transfers)
    unmatched_.Remove(recv.message.tag, recv.message.peer, &recv);
  return true;
}

void TagMatcher::PostSend(Transfer& send) {
  const Message& message = send.message;
  Link& link = channel_->LinkTo(message.peer);
  if (message.bytes() <= kEagerMessageBytes) {
    return link.Post(message.peer,
                     {Envelope::Kind::kEager, 0, message.tag, message.bytes(), message.dtype},
                     static_cast<const std::byte*>(message.data), &send);
  }
  send.id = next_id_++;
  offered_.Add(send.id, message.peer, &send);
  link.Post(message.peer,
            {Envelope::Kind::kOffer, send.id, message.tag, message.bytes(), message.dtype},
            static_cast<const std::byte*>(message.data), nullptr);
}

void TagMatcher::PostRecv(Transfer& recv) {
  const std::optional<Unexpected> early = unexpected_.Take(recv.message.tag, recv.message.peer);
  if (!early) return unmatched_.Add(recv.message.tag, recv.message.peer, &recv);
  if (early->envelope.kind == Envelope::Kind::kOffer && --unexpected_offers_[early->peer] == 0)
    unexpected_offers_.erase(early->peer);
  Match(recv, early->peer, early->envelope, early->payload.data());
}

bool TagMatcher::Expects(int peer, const Envelope& envelope) {
  if (!IsValid(DType{envelope.dtype})) return false;
  switch (envelope.kind) {
    case Envelope::Kind::kClosing:
      return true;
    case Envelope::Kind::kEager:
      return envelope.bytes <= kEagerMessageBytes;
    case Envelope::Kind::kOffer:
      return envelope.bytes > kEagerMessageBytes && envelope.bytes <= kMaxBufferBytes;
    case Envelope::Kind::kAccept:
      return offered_.Has(envelope.id, peer);
    case Envelope::Kind::kBody: {
      const auto recv = accepted_.find({peer, envelope.id});
      // A body comes once.
      return recv != accepted_.end() && envelope.bytes != 0 &&
             std::exchange(recv->second->awaited_bytes, 0) == envelope.bytes;
    }
    default:
      return false;
  }
}

void TagMatcher::Delivered(int peer, const Envelope& envelope, const std::byte* payload) {
  if (envelope.kind == Envelope::Kind::kClosing) [[unlikely]] {
    closing_peers_[peer] = envelope.tag;
    return SayClosing(peer);
  }
  if (envelope.kind == Envelope::Kind::kAccept || envelope.kind == Envelope::Kind::kTaken) {
    Transfer& send = *offered_.Take(envelope.id, peer).value_or(nullptr);
    if (envelope.kind == Envelope::Kind::kTaken) return Complete(send);
    return channel_->LinkTo(peer).Post(
        peer, {Envelope::Kind::kBody, send.id, send.message.tag, send.message.bytes()},
        static_cast<const std::byte*>(send.message.data), &send);
  }
  if (const std::optional<Transfer*> recv = unmatched_.Take(envelope.tag, peer))
    return Match(**recv, peer, envelope, payload);
  if (envelope.kind == Envelope::Kind::kOffer) ++unexpected_offers_[peer];
  unexpected_.Add(envelope.tag, peer,
                  {peer, envelope, {payload, payload + envelope.payload_bytes()}});
}

void TagMatcher::Match(Transfer& recv, int peer, const Envelope& envelope,
                       const std::byte* payload) {
  Message& message = recv.message;
  message.peer = peer;
  recv.matched = true;
  if (message.allocator != nullptr) {
    const absl::StatusOr<std::byte*> memory = message.allocator->Allocate(envelope.bytes);
    if (!memory.ok())
      return health_.Fail(WithContext(absl::StrCat("rank ", rank_), memory.status()));
    message.data = *memory;
    message.count = envelope.bytes;
  }
  if (envelope.bytes > message.bytes()) {
    return health_.Fail(Mismatch("rank ", peer, " sends ", envelope.bytes, " bytes to rank ", rank_,
                                 ", whose ", Describe(message), " has room for ", message.bytes()));
  }
  if (const CallOptions& options = *recv.owner->options; options.same_dtype || options.same_count) {
    const absl::Status fit =
        CheckFit(message, options, peer, rank_, DType{envelope.dtype}, envelope.bytes);
    if (!fit.ok()) return health_.Fail(fit);
  }
  if (message.receipt != nullptr) *message.receipt = {.bytes = envelope.bytes, .source = peer};
  if (envelope.kind == Envelope::Kind::kEager) {
    kernels::Copy(static_cast<std::byte*>(message.data), payload, envelope.bytes);
    return Complete(recv);
  }
  recv.id = envelope.id;
  recv.awaited_bytes = envelope.bytes;
  if (!accepted_.emplace(std::pair(peer, envelope.id), &recv).second)
    return health_.Fail(PeerLost("rank ", peer, " is cut off: it has offered one message twice"));
  channel_->LinkTo(peer).Post(peer, {Envelope::Kind::kAccept, envelope.id, 0, 0}, nullptr, nullptr);
}

std::byte* TagMatcher::BodyTarget(int peer, uint32_t id) {
  return static_cast<std::byte*>(accepted_.at({peer, id})->message.data);
}

void TagMatcher::BodyLanded(int peer, uint32_t id) {
  Complete(*accepted_.extract({peer, id}).mapped());
}

void TagMatcher::Complete(Transfer& transfer) {
  transfer.done = true;
  if (--transfer.owner->unfinished_transfers == 0) finished_.push_back(transfer.owner);
}

void TagMatcher::SayClosing(int peer) {
  if (closing_after_ && told_.insert(peer).second)
    channel_->LinkTo(peer).Post(peer, {Envelope::Kind::kClosing, 0, *closing_after_}, nullptr,
                                nullptr);
}

void TagMatcher::BeginClosing(const Pending& pending, int size, uint64_t collectives) {
  closing_after_ = collectives;
  for (const auto& [peer, its_collectives] : closing_peers_) SayClosing(peer);
  for (const Operation* batch = pending.on_links.front(); batch != nullptr; batch = batch->next) {
    for (const Transfer& transfer : batch->transfers) {
      if (transfer.done) continue;
      if (transfer.message.peer != kAnySource) SayClosing(transfer.message.peer);
      for (int peer = 0; peer < size && transfer.message.peer == kAnySource; ++peer)
        SayClosing(peer);
    }
  }
}

absl::Status TagMatcher::CheckClosing(const Pending& pending, int size) const {
  const auto lost = [](const std::string& what, int peer) {
    return PeerLost(what, ": rank ", peer, " is destroying the communicator");
  };
  if (closing_after_ && !unexpected_offers_.empty() && !pending.on_links.empty())
    return lost(absl::StrCat("a send of rank ", unexpected_offers_.begin()->first), rank_);
  if (closing_peers_.empty()) return absl::OkStatus();
  const Operation* const last = pending.in_order.back();
  for (const auto& [peer, collectives] : closing_peers_) {
    if (last != nullptr && last->sequence > collectives) return lost(Describe(*last), peer);
  }
  for (const Operation* batch = pending.on_links.front(); batch != nullptr; batch = batch->next) {
    for (const Transfer& transfer : batch->transfers) {
      const Message& message = transfer.message;
      if (message.is_send || transfer.matched) continue;
      if (closing_peers_.contains(message.peer)) return lost(Describe(message), message.peer);
      if (message.peer == kAnySource &&
          std::cmp_equal(closing_peers_.size() - closing_peers_.count(rank_), size - 1))
        return lost(Describe(message), closing_peers_.begin()->first);
    }
  }
  return absl::OkStatus();
}

void TagMatcher::Clear() {
  unmatched_ = offered_ = {};
  unexpected_ = {};
  accepted_.clear();
  finished_.clear();
}

}  // namespace fusecomm
