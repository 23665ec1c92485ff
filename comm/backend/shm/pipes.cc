#include "comm/backend/shm/pipes.h"

#include <algorithm>
#include <bit>

#include "comm/backend/shm/exchange.h"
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
  Writer& writer = writers_[receiver];
  if (envelope.kind == Envelope::Kind::kOffer) ++writer.open_offers;
  if (envelope.kind != Envelope::Kind::kAccept ||
      !direct_reads_.Begin(receiver, envelope.id, listener_.BodyTarget(peer, envelope.id),
                           /*is_exchange=*/writer.open_offers > 0 || !writer.bodies.empty())) {
    Enqueue(receiver, {envelope, payload, token});
  }
}

[[gnu::flatten]] void Pipes::Enqueue(int receiver, Outgoing message) {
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
    worked |= WriteShort(peer) || WriteBody(peer);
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

bool Pipes::WriteShort(int receiver) {
  std::deque<Outgoing>& queue = writers_[receiver].short_messages;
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

[[gnu::noinline]] bool Pipes::MapFirst(size_t offset, size_t bytes, Ring& ring, bool reserve) {
  const size_t start = RoundDown(offset, kPageBytes);
  const size_t length = RoundUp(bytes, kPageBytes);
  absl::StatusOr<Mapping> mapped = segment_.file().Map(start, length);
  const absl::Status status = mapped.ok() && reserve
                                  ? segment_.file().Reserve(start, length, mapped->data())
                                  : mapped.status();
  health_.Fail(WithContext(absl::StrCat("rank ", local_peers_.ranks()[segment_.rank()]), status));
  if (!status.ok()) return false;
  ring.pages = *std::move(mapped);
  ring.data = ring.pages.data() + (offset - start);
  return true;
}

Frame& Pipes::NextFrame(int receiver) const {
  return segment_.FrameOf(segment_.PipeBetween(segment_.rank(), receiver),
                          writers_[receiver].posted);
}

void Pipes::Publish(int receiver, Outgoing& message, size_t place, size_t bytes) {
  Frame& frame = NextFrame(receiver);
  frame.envelope = message.envelope;
  frame.place = static_cast<uint32_t>(place);
  frame.bytes = static_cast<uint32_t>(bytes);
  frame.number.store(++writers_[receiver].posted, std::memory_order_release);
  local_peers_.NoteNews();
  message.written += bytes;
  if (message.is_written() && message.token != nullptr) listener_.Sent(message.token);
}

bool Pipes::Write(int receiver, Outgoing& message) {
  Writer& writer = writers_[receiver];
  Frame& frame = NextFrame(receiver);
  const size_t capacity = segment_.ring_bytes();
  const size_t total = message.envelope.payload_bytes();
  const size_t bytes = std::min(total - message.written, capacity / 4);
  const size_t ring_bytes =
      bytes > frame.small_payload.size() ? RoundUp(bytes, kCacheLineBytes) : 0;
  // A payload never wraps around the end of the ring.
  const bool wraps = (writer.ring_head & (capacity - 1)) + ring_bytes > capacity;
  const uint64_t start = wraps ? RoundUp(writer.ring_head, capacity) : writer.ring_head;
  if (!HasRoom(receiver, start + ring_bytes)) return false;
  if (ring_bytes > 0 &&
      !Map(segment_.RingOffset(segment_.rank(), receiver), capacity, writer.ring, true))
    return false;

  const size_t offset = start & (capacity - 1);
  if (message.envelope.kind == Envelope::Kind::kOffer) {
    const auto origin = direct_reads_.OriginOf(message.payload, message.envelope.bytes);
    frame.small_payload = std::bit_cast<decltype(frame.small_payload)>(origin);
  } else if (ring_bytes > 0) {
    copier_.Write(writer.ring.data + offset, message.payload + message.written, bytes, total);
  } else {
    kernels::Copy(frame.small_payload.data(), message.payload + message.written, bytes);
  }
  writer.frame_starts[writer.posted % kMostPipeFrames] = start;
  writer.ring_head = start + ring_bytes;
  Publish(receiver, message, offset, bytes);
  if (ring_bytes > 0 && offset + 2 * ring_bytes <= capacity)
    kernels::ClaimForNextWrite(writer.ring.data + offset + ring_bytes, ring_bytes);
  // No sooner, or this rank might leave while the sender still waits to hear it.
  if (message.envelope.kind == Envelope::Kind::kTaken)
    listener_.BodyLanded(local_peers_.ranks()[receiver], message.envelope.id);
  return true;
}

// Short fragments let the receiver begin early, which is no gain if it is busy sending.
std::span<const std::byte> Pipes::NextFragment(int receiver) const {
  const Outgoing& body = writers_[receiver].bodies.front();
  const size_t total = body.envelope.bytes;
  const size_t most = direct_reads_.HasOfferFrom(receiver)
                          ? CeilDiv(total, CeilDiv(total, segment_.chunk_bytes()))
                          : WindowBytes(total, segment_.chunk_bytes(), 1);
  return {body.payload + body.written,
          std::min(total - body.written, RoundUp(most, kCacheLineBytes))};
}

void Pipes::PublishBody(int receiver, size_t chunk, size_t bytes) {
  Writer& writer = writers_[receiver];
  writer.frame_starts[writer.posted % kMostPipeFrames] = writer.ring_head;
  Publish(receiver, writer.bodies.front(), chunk, bytes);
  if (writer.bodies.front().is_written()) writer.bodies.pop_front();
}

// The best is one that this rank has read last, since its lines are already here.
std::optional<Pipes::Claim> Pipes::ClaimChunk(int receiver) const {
  using enum ChunkState;
  auto& own = segment_.PipeBetween(segment_.rank(), receiver).chunks;
  auto& theirs = segment_.PipeBetween(receiver, segment_.rank()).chunks;
  for (const auto& [states, wanted] :
       {std::pair(&own, kWithOwner), std::pair(&theirs, kWithReceiver),
        std::pair(&own, kWithReceiver)}) {
    for (size_t chunk = 0; chunk < kPipeChunks; ++chunk) {
      std::atomic<ChunkState>& state = (*states)[chunk];
      if (ChunkState seen = state.load(std::memory_order_relaxed);
          seen == wanted && state.compare_exchange_strong(seen, kBusy, std::memory_order_acquire))
        return Claim{.chunk = states == &own ? chunk : kPipeChunks + chunk,
                     .is_cached = states == &theirs || wanted == kWithOwner};
    }
  }
  return std::nullopt;
}

std::byte* Pipes::ChunkAt(int peer, bool is_own, size_t chunk) const {
  return (is_own ? writers_[peer].chunks : readers_[peer].chunks).data +
         chunk % kPipeChunks * segment_.chunk_bytes();
}

bool Pipes::WriteBody(int receiver) {
  Writer& writer = writers_[receiver];
  if (writer.bodies.empty() || !HasRoom(receiver, writer.ring_head) ||
      !Map(segment_.ChunksOffset(segment_.rank(), receiver), kPipeChunks * segment_.chunk_bytes(),
           writer.chunks, true))
    return false;
  const std::optional<Claim> claim = ClaimChunk(receiver);
  if (!claim) return false;
  const std::span<const std::byte> fragment = NextFragment(receiver);
  std::byte* const chunk = ChunkAt(receiver, claim->chunk < kPipeChunks, claim->chunk);
  // The copier has learnt what suits lines that the peer holds, which may be to evict them.
  if (claim->is_cached) {
    kernels::Copy(chunk, fragment.data(), fragment.size());
  } else {
    copier_.Write(chunk, fragment.data(), fragment.size(), writer.bodies.front().envelope.bytes);
  }
  PublishBody(receiver, claim->chunk, fragment.size());
  return true;
}

bool Pipes::Read(int sender) {
  Reader& reader = readers_[sender];
  Pipe& pipe = segment_.PipeBetween(sender, segment_.rank());
  const Frame& frame = segment_.FrameOf(pipe, reader.taken);
  if (frame.number.load(std::memory_order_acquire) != reader.taken + 1) return false;
  if (frame.envelope.kind == Envelope::Kind::kBody ? !ReadBody(sender, frame)
                                                   : !ReadShort(sender, frame))
    return false;
  pipe.taken.Raise(++reader.taken);
  local_peers_.NoteNews();
  return true;
}

bool Pipes::ReadShort(int sender, const Frame& frame) {
  Reader& reader = readers_[sender];
  const bool in_ring = frame.bytes > frame.small_payload.size();
  if (in_ring &&
      !Map(segment_.RingOffset(sender, segment_.rank()), segment_.ring_bytes(), reader.ring, false))
    return false;
  const std::byte* payload = in_ring ? reader.ring.data + frame.place : frame.small_payload.data();
  const Envelope& envelope = frame.envelope;
  const int peer = local_peers_.ranks()[sender];
  if (frame.bytes == envelope.payload_bytes()) {
    if (envelope.kind == Envelope::Kind::kOffer) {
      direct_reads_.NoteOffer(sender, envelope.id,
                              std::bit_cast<DirectReads::Origin>(frame.small_payload),
                              envelope.bytes);
    }
    if (envelope.kind == Envelope::Kind::kAccept || envelope.kind == Envelope::Kind::kTaken)
      --writers_[sender].open_offers;
    listener_.Delivered(peer, envelope, payload);
  } else {
    reader.eager.insert(reader.eager.end(), payload, payload + frame.bytes);
    if (reader.eager.size() == envelope.bytes)
      listener_.Delivered(peer, envelope, std::exchange(reader.eager, {}).data());
  }
  return true;
}

bool Pipes::ReadBody(int sender, const Frame& frame) {
  const int me = segment_.rank();
  Reader& reader = readers_[sender];
  Writer& writer = writers_[sender];
  const bool is_own = frame.place >= kPipeChunks;
  const size_t chunk = frame.place % kPipeChunks;
  if (!is_own && !Map(segment_.ChunksOffset(sender, me), kPipeChunks * segment_.chunk_bytes(),
                      reader.chunks, false))
    return false;
  const Envelope& envelope = frame.envelope;
  const int peer = local_peers_.ranks()[sender];
  const bool replies = sender != me && !writer.bodies.empty() && HasRoom(sender, writer.ring_head);
  const std::span<const std::byte> reply =
      replies ? NextFragment(sender) : std::span<const std::byte>();
  outputs_[replies ? 1 : 0].Swap(
      {listener_.BodyTarget(peer, envelope.id) + reader.body_read, frame.bytes},
      ChunkAt(sender, is_own, chunk), reply, envelope.bytes);
  if (replies) {
    PublishBody(sender, is_own ? chunk : kPipeChunks + chunk, reply.size());
  } else {
    Pipe& owners = is_own ? segment_.PipeBetween(me, sender) : segment_.PipeBetween(sender, me);
    owners.chunks[chunk].store(is_own ? ChunkState::kWithOwner : ChunkState::kWithReceiver,
                               std::memory_order_release);
  }
  reader.body_read += frame.bytes;
  if (reader.body_read == envelope.bytes) {
    reader.body_read = 0;
    direct_reads_.NoteLanded(sender, envelope.id);
    listener_.BodyLanded(peer, envelope.id);
  }
  return true;
}

}  // namespace fusecomm::shm
