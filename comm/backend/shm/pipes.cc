#include "comm/backend/shm/pipes.h"

#include <algorithm>
#include <bit>

#include "comm/memory/host/copy.h"
#include "comm/memory/host/prefetch.h"

namespace fusecomm::shm {

Pipes::Pipes(const Segment& segment, Arena& arena, LocalPeers& local_peers, LinkListener& listener,
             Health& health)
    : segment_(segment),
      local_peers_(local_peers),
      listener_(listener),
      health_(health),
      direct_reads_(segment, arena, local_peers),
      writers_(segment.size()),
      readers_(segment.size()) {}

void Pipes::Post(int peer, const Envelope& envelope, const std::byte* payload, void* token) {
  const std::vector<int>& ranks = local_peers_.ranks();
  const int receiver = static_cast<int>(std::ranges::lower_bound(ranks, peer) - ranks.begin());
  if (envelope.kind != Envelope::Kind::kAccept ||
      !direct_reads_.Begin(receiver, envelope.id, listener_.BodyTarget(peer, envelope.id))) {
    Enqueue(receiver, {envelope, payload, token});
  }
}

void Pipes::Enqueue(int receiver, Outgoing message) {
  Writer& writer = writers_[receiver];
  if (message.envelope.kind == Envelope::Kind::kBody) {
    writer.bodies.push_back(message);
  } else if (!writer.short_messages.empty() || !Write(receiver, message) || !message.is_written()) {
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
  return ReadDirectly() || worked;
}

bool Pipes::ReadDirectly() {
  if (!direct_reads_.busy()) return false;
  const std::optional<DirectReads::Outcome> outcome = direct_reads_.Progress();
  if (outcome && health_.ok()) {
    Enqueue(outcome->sender,
            {{outcome->landed ? Envelope::Kind::kTaken : Envelope::Kind::kAccept, outcome->id}});
  }
  return true;
}

bool Pipes::WriteFront(int receiver, std::deque<Outgoing>& queue) {
  if (queue.empty() || !Write(receiver, queue.front())) return false;
  if (queue.front().is_written()) queue.pop_front();
  return true;
}

bool Pipes::HasRoom(int receiver, uint64_t ring_end) {
  Writer& writer = writers_[receiver];
  const auto fits = [&] {
    const uint64_t in_flight = writer.posted - writer.known_taken;
    return in_flight == 0 ||
           (in_flight < segment_.pipe_frames() &&
            ring_end - writer.frame_starts[writer.known_taken % kMostPipeFrames] <=
                segment_.ring_bytes());
  };
  if (fits()) return true;  // Usually, without a look at the receiver's cache line.
  writer.known_taken = segment_.PipeBetween(segment_.rank(), receiver).taken.Read();
  return fits();
}

bool Pipes::MapRing(int sender, int receiver, Ring& ring, bool reserve) {
  if (ring.data != nullptr) return true;
  const size_t offset = segment_.RingOffset(sender, receiver);
  const size_t start = RoundDown(offset, kPageBytes);
  const size_t bytes = RoundUp(segment_.ring_bytes(), kPageBytes);
  absl::StatusOr<Mapping> mapped = segment_.file().Map(start, bytes);
  const absl::Status status = mapped.ok() && reserve
                                  ? segment_.file().Reserve(start, bytes, mapped->data())
                                  : mapped.status();
  health_.Fail(WithContext(absl::StrCat("rank ", local_peers_.ranks()[segment_.rank()]), status));
  if (!status.ok()) return false;
  ring.pages = *std::move(mapped);
  ring.data = ring.pages.data() + (offset - start);
  return true;
}

bool Pipes::Write(int receiver, Outgoing& message) {
  Writer& writer = writers_[receiver];
  Frame& frame = segment_.FrameOf(segment_.PipeBetween(segment_.rank(), receiver), writer.posted);
  const size_t capacity = segment_.ring_bytes();
  const size_t total = message.envelope.payload_bytes();
  constexpr size_t kLongestFragment = 64 * kKiB;
  const size_t bytes = std::min({total - message.written, kLongestFragment, capacity / 4});
  const size_t ring_bytes =
      bytes > frame.small_payload.size() ? RoundUp(bytes, kCacheLineBytes) : 0;
  // A payload never wraps around the end of the ring.
  const bool wraps = (writer.ring_head & (capacity - 1)) + ring_bytes > capacity;
  const uint64_t start = wraps ? RoundUp(writer.ring_head, capacity) : writer.ring_head;
  if (!HasRoom(receiver, start + ring_bytes)) return false;
  if (ring_bytes > 0 && !MapRing(segment_.rank(), receiver, writer.ring, true)) return false;

  const auto offset = static_cast<uint32_t>(start & (capacity - 1));
  if (message.envelope.kind == Envelope::Kind::kOffer) {
    const auto origin = direct_reads_.OriginOf(message.payload, message.envelope.bytes);
    frame.small_payload = std::bit_cast<decltype(frame.small_payload)>(origin);
  } else {
    writer.copier.Write(ring_bytes > 0 ? writer.ring.data + offset : frame.small_payload.data(),
                        message.payload + message.written, bytes, total);
  }
  frame.envelope = message.envelope;
  frame.ring_offset = offset;
  frame.bytes = static_cast<uint32_t>(bytes);
  writer.frame_starts[writer.posted % kMostPipeFrames] = start;
  writer.ring_head = start + ring_bytes;
  frame.number.store(++writer.posted, std::memory_order_release);
  local_peers_.NoteNews();
  if (ring_bytes > 0 && offset + 2 * ring_bytes <= capacity)
    kernels::ClaimForNextWrite(writer.ring.data + offset + ring_bytes, ring_bytes);

  message.written += bytes;
  if (message.written == total && message.token != nullptr) listener_.Sent(message.token);
  // No sooner, or this rank might leave while the sender still waits to hear it.
  if (message.envelope.kind == Envelope::Kind::kTaken)
    listener_.BodyLanded(local_peers_.ranks()[receiver], message.envelope.id);
  return true;
}

bool Pipes::Read(int sender) {
  Reader& reader = readers_[sender];
  Pipe& pipe = segment_.PipeBetween(sender, segment_.rank());
  const Frame& frame = segment_.FrameOf(pipe, reader.taken);
  if (frame.number.load(std::memory_order_acquire) != reader.taken + 1) return false;
  const bool in_ring = frame.bytes > frame.small_payload.size();
  if (in_ring && !MapRing(sender, segment_.rank(), reader.ring, false)) return false;

  const std::byte* payload =
      in_ring ? reader.ring.data + frame.ring_offset : frame.small_payload.data();
  const Envelope& envelope = frame.envelope;
  const int peer = local_peers_.ranks()[sender];
  if (envelope.kind == Envelope::Kind::kBody) {
    kernels::CopyOut(listener_.BodyTarget(peer, envelope.id) + reader.body_read, payload,
                     frame.bytes, envelope.bytes);
    reader.body_read += frame.bytes;
    if (reader.body_read == envelope.bytes) {
      reader.body_read = 0;
      direct_reads_.NoteLanded(sender, envelope.id);
      listener_.BodyLanded(peer, envelope.id);
    }
  } else if (frame.bytes == envelope.payload_bytes()) {
    if (envelope.kind == Envelope::Kind::kOffer) {
      direct_reads_.NoteOffer(sender, envelope.id,
                              std::bit_cast<DirectReads::Origin>(frame.small_payload),
                              envelope.bytes);
    }
    listener_.Delivered(peer, envelope, payload);
  } else {
    reader.eager.insert(reader.eager.end(), payload, payload + frame.bytes);
    if (reader.eager.size() == envelope.bytes)
      listener_.Delivered(peer, envelope, std::exchange(reader.eager, {}).data());
  }
  pipe.taken.Raise(++reader.taken);
  local_peers_.NoteNews();
  return true;
}

}  // namespace fusecomm::shm
