#include "comm/backend/shm/pipes.h"

#include <algorithm>

#include "comm/memory/host/copy.h"

namespace fusecomm::shm {
namespace {

constexpr size_t kFragmentBytes = 32 * kKiB;
static_assert(kEagerMessageBytes <= kFragmentBytes);

}  // namespace

Pipes::Pipes(const Segment& segment, LocalPeers& local_peers, LinkListener& listener,
             Health& health)
    : segment_(segment),
      local_peers_(local_peers),
      listener_(listener),
      health_(health),
      writers_(segment.size()),
      readers_(segment.size()) {}

void Pipes::Post(int peer, const Envelope& envelope, const std::byte* payload, void* token) {
  const std::vector<int>& ranks = local_peers_.ranks();
  const int receiver = static_cast<int>(std::ranges::lower_bound(ranks, peer) - ranks.begin());
  Writer& writer = writers_[receiver];
  Outgoing message{envelope, payload, token};
  if (envelope.kind == Envelope::Kind::kBody) {
    writer.bodies.push_back(message);
  } else if (!writer.short_messages.empty() || !Write(receiver, message)) {
    writer.short_messages.push_back(message);
  }
}

bool Pipes::Progress() {
  bool worked = false;
  for (int peer = 0; peer < segment_.size(); ++peer) {
    Writer& writer = writers_[peer];
    worked |= WriteFront(peer, writer.short_messages) || WriteFront(peer, writer.bodies);
    worked |= Read(peer);
  }
  return worked;
}

bool Pipes::WriteFront(int receiver, std::deque<Outgoing>& queue) {
  if (queue.empty() || !Write(receiver, queue.front())) return false;
  if (queue.front().written == queue.front().envelope.payload_bytes()) queue.pop_front();
  return true;
}

bool Pipes::HasRoom(int receiver, uint64_t ring_end) {
  Writer& writer = writers_[receiver];
  const auto fits = [&] {
    const uint64_t in_flight = writer.posted - writer.known_taken;
    return in_flight == 0 ||
           (in_flight < kPipeFrames &&
            ring_end - writer.frame_starts[writer.known_taken % kPipeFrames] <= kPipeRingBytes);
  };
  if (fits()) return true;  // Usually, without a look at the receiver's cache line.
  writer.known_taken = segment_.PipeBetween(segment_.rank(), receiver).taken.Read();
  return fits();
}

bool Pipes::MapRing(int sender, int receiver, Mapping& ring, bool reserve) {
  if (ring.data() != nullptr) return true;
  const size_t offset = segment_.RingOffset(sender, receiver);
  absl::StatusOr<Mapping> mapped = segment_.file().Map(offset, kPipeRingBytes);
  const absl::Status status = mapped.ok() && reserve
                                  ? segment_.file().Reserve(offset, kPipeRingBytes, mapped->data())
                                  : mapped.status();
  health_.Fail(WithContext(absl::StrCat("rank ", local_peers_.ranks()[segment_.rank()]), status));
  if (status.ok()) ring = *std::move(mapped);
  return status.ok();
}

bool Pipes::Write(int receiver, Outgoing& message) {
  Writer& writer = writers_[receiver];
  Frame& frame =
      segment_.PipeBetween(segment_.rank(), receiver).frames[writer.posted % kPipeFrames];
  const size_t total = message.envelope.payload_bytes();
  const size_t bytes = std::min(total - message.written, kFragmentBytes);
  const size_t ring_bytes =
      bytes > frame.small_payload.size() ? RoundUp(bytes, kCacheLineBytes) : 0;
  // A payload never wraps around the end of the ring.
  const bool wraps = writer.ring_head % kPipeRingBytes + ring_bytes > kPipeRingBytes;
  const uint64_t start = wraps ? RoundUp(writer.ring_head, kPipeRingBytes) : writer.ring_head;
  if (!HasRoom(receiver, start + ring_bytes)) return false;
  if (ring_bytes > 0 && !MapRing(segment_.rank(), receiver, writer.ring, true)) return false;

  const auto offset = static_cast<uint32_t>(start % kPipeRingBytes);
  kernels::CopyIn(ring_bytes > 0 ? writer.ring.data() + offset : frame.small_payload.data(),
                  message.payload + message.written, bytes, total);
  frame.envelope = message.envelope;
  frame.ring_offset = offset;
  frame.bytes = static_cast<uint32_t>(bytes);
  writer.frame_starts[writer.posted % kPipeFrames] = start;
  writer.ring_head = start + ring_bytes;
  frame.number.store(++writer.posted, std::memory_order_release);
  local_peers_.NoteNews();

  message.written += bytes;
  if (message.written == total && message.token != nullptr) listener_.Sent(message.token);
  return true;
}

bool Pipes::Read(int sender) {
  Reader& reader = readers_[sender];
  Pipe& pipe = segment_.PipeBetween(sender, segment_.rank());
  const Frame& frame = pipe.frames[reader.taken % kPipeFrames];
  if (frame.number.load(std::memory_order_acquire) != reader.taken + 1) return false;
  const bool in_ring = frame.bytes > frame.small_payload.size();
  if (in_ring && !MapRing(sender, segment_.rank(), reader.ring, false)) return false;

  const std::byte* payload =
      in_ring ? reader.ring.data() + frame.ring_offset : frame.small_payload.data();
  const Envelope& envelope = frame.envelope;
  const int peer = local_peers_.ranks()[sender];
  if (envelope.kind == Envelope::Kind::kBody) {
    kernels::CopyOut(listener_.BodyTarget(peer, envelope.id) + reader.body_read, payload,
                     frame.bytes, envelope.bytes);
    reader.body_read += frame.bytes;
    if (reader.body_read == envelope.bytes) {
      reader.body_read = 0;
      listener_.BodyLanded(peer, envelope.id);
    }
  } else {
    listener_.Delivered(peer, envelope, payload);
  }
  pipe.taken.Raise(++reader.taken);
  local_peers_.NoteNews();
  return true;
}

}  // namespace fusecomm::shm
