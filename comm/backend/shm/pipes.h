// Send/recv among local ranks. Each ordered pair has a pipe: a ring of one-line frames, a ring
// of bytes for short payloads that do not fit in a frame, and a few chunks for the bodies of long
// messages. A rank that reads a chunk, and has a body for its sender too, refills it in the same
// pass and sends it back.
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "comm/backend/link.h"
#include "comm/backend/shm/direct_reads.h"
#include "comm/backend/shm/local_peers.h"
#include "comm/backend/shm/segment.h"
#include "comm/backend/shm/stage_writer.h"
#include "comm/core/health.h"

namespace fusecomm::shm {

class Pipes final : public Link {
 public:
  Pipes(const Segment& segment, Arena& arena, LocalPeers& local_peers, LinkListener& listener,
        Health& health);

  // `peer` is the communicator's number of a local rank.
  void Post(int peer, const Envelope& envelope, const std::byte* payload, void* token) override;

  // Writes and reads a bounded amount. Returns whether it was anything.
  bool Progress();

 private:
  struct Outgoing {
    Envelope envelope;
    const std::byte* payload;
    void* token;
    size_t written = 0;

    bool is_written() const { return written == envelope.payload_bytes(); }
  };
  struct Ring {
    Mapping pages;  // Small rings share theirs.
    std::byte* data = nullptr;
  };
  struct Writer {
    std::deque<Outgoing> short_messages;
    std::deque<Outgoing> bodies;  // Apart, so that a long one holds up no short one.
    Ring ring;
    Ring chunks;
    size_t open_offers = 0;
    uint64_t posted = 0;
    uint64_t known_taken = 0;
    uint64_t ring_head = 0;
    std::array<uint64_t, kMostPipeFrames>
        frame_starts{};  // `ring_head` before each frame in flight.
  };
  struct Reader {
    Ring ring;
    Ring chunks;
    uint64_t taken = 0;
    size_t body_read = 0;
    std::vector<std::byte> eager;  // So far, of a message that is longer than a fragment.
  };
  struct Claim {
    size_t chunk;    // Numbered as in a frame.
    bool is_cached;  // This rank has read it last.
  };

  void Enqueue(int receiver, Outgoing message);
  bool ReadDirectly();

  // Each writes or reads one frame, if it can.
  bool Write(int receiver, Outgoing& message);
  bool WriteShort(int receiver);
  bool WriteBody(int receiver);
  bool Read(int sender);
  bool ReadShort(int sender, const Frame& frame);
  bool ReadBody(int sender, const Frame& frame);

  std::span<const std::byte> NextFragment(int receiver) const;
  std::optional<Claim> ClaimChunk(int receiver) const;
  std::byte* ChunkAt(int peer, bool is_own, size_t chunk) const;
  Frame& NextFrame(int receiver) const;
  // Sends the next frame, for `bytes` more of `message`, which are at `place`.
  void Publish(int receiver, Outgoing& message, size_t place, size_t bytes);
  void PublishBody(int receiver, size_t chunk, size_t bytes);
  bool HasRoom(int receiver, uint64_t ring_end);
  bool Map(size_t offset, size_t bytes, Ring& ring, bool reserve) {
    return ring.data != nullptr || MapFirst(offset, bytes, ring, reserve);
  }
  bool MapFirst(size_t offset, size_t bytes, Ring& ring, bool reserve);

  const Segment& segment_;
  LocalPeers& local_peers_;
  LinkListener& listener_;
  Health& health_;
  DirectReads direct_reads_;
  StageWriter copier_;
  std::array<kernels::OutputWriter, 2> outputs_;  // Without a chunk to send back, and with one.
  std::vector<Writer> writers_;
  std::vector<Reader> readers_;
};

}  // namespace fusecomm::shm
