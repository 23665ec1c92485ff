#include "comm/transport/tcp/sender.h"

namespace fusecomm::tcp {
namespace {

// Takes up to `bytes` off the front of `from`, and that many off `bytes`.
TlsStream::Bytes Take(TlsStream::Bytes& from, size_t& bytes) {
  const TlsStream::Bytes taken = from.first(std::min(bytes, from.size()));
  from = from.subspan(taken.size());
  bytes -= taken.size();
  return taken;
}

}  // namespace

void Sender::Add(Channel channel, std::span<const std::byte> head, std::span<const std::byte> rest,
                 Outstanding* outstanding) {
  // One part is sent faster than two, by more than copying this much takes.
  constexpr size_t kLongestCopiedBytes = kKiB;
  Message message{channel, std::move(spare_head_), rest, outstanding};
  message.head.assign(head.begin(), head.end());
  if (outstanding == nullptr || rest.size() <= kLongestCopiedBytes) {
    message.head.insert(message.head.end(), rest.begin(), rest.end());
    message.rest = {};
  }
  (channel == kControlChannel ? control_ : data_).push_back(std::move(message));
  if (outstanding != nullptr) ++outstanding->count;
  if (CarriesCollectives(channel)) ++collective_transfers_;
}

void Sender::BeginFragment() {
  queue_ = control_.empty() ? &data_ : &control_;
  const Message& message = queue_->front();
  size_t skipped = message.sent;
  size_t bytes = std::min(message.size() - skipped, kMaxFragmentBytes);
  header_ = {message.channel, static_cast<uint32_t>(bytes),
             skipped + bytes == message.size() ? 1U : 0U};
  parts_ = {std::as_bytes(std::span(&header_, 1)), message.head, message.rest};
  for (TlsStream::Bytes& part : std::span(parts_).subspan(1)) {
    Take(part, skipped);
    part = Take(part, bytes);
  }
}

void Sender::EndFragment() {
  std::deque<Message>& queue = *std::exchange(queue_, nullptr);
  Message& message = queue.front();
  message.sent += header_.bytes;
  if (header_.is_last == 0) return;
  if (message.outstanding != nullptr) message.outstanding->NoteSuccess();
  if (CarriesCollectives(message.channel)) --collective_transfers_;
  spare_head_ = std::move(message.head);
  queue.pop_front();
}

absl::StatusOr<bool> Sender::Write(TlsStream& stream) {
  size_t moved = 0;
  bool any_ended = false;
  while (!empty() && moved < kMaxFragmentBytes) {
    if (queue_ == nullptr) BeginFragment();
    FUSECOMM_ASSIGN_OR_RETURN(const size_t taken, stream.Write(parts_));
    moved += taken;
    size_t to_skip = taken;
    for (TlsStream::Bytes& part : parts_) Take(part, to_skip);
    if (stream.has_backlog()) break;
    if (std::ranges::all_of(parts_, &TlsStream::Bytes::empty)) {
      EndFragment();
      any_ended = true;
    } else if (taken == 0) {
      break;
    }
  }
  return moved > 0 || any_ended;
}

}  // namespace fusecomm::tcp
