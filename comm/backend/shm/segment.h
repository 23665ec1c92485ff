// The layout of shared memory: after the status board, one block for each local rank, then the
// pipes' rings, the out-of-band buffers and the arena. Every flag has a single writer, the block's
// owner, unless its comment says otherwise.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "comm/backend/link.h"
#include "comm/backend/shm/shared_file.h"
#include "comm/core/signature.h"
#include "comm/os/peer_memory.h"

namespace fusecomm::shm {

inline constexpr int kMaxLocalRanks = 256;
inline constexpr size_t kSlotBytes = 16 * kKiB;
inline constexpr size_t kStageCount = 4;
inline constexpr size_t kMostPipeFrames = 64;
inline constexpr size_t kPipeChunks = 4;

inline constexpr size_t kOutOfBandBytes = 256 * kKiB;
// Processors prefetch cache lines in pairs, so neighbours would still disturb each other.
inline constexpr size_t kFlagSpacing = 2 * kCacheLineBytes;

// A count that only grows. What its writer did before Raise() is visible to whoever Read()s it.
struct alignas(kFlagSpacing) Flag {
  void Raise(uint64_t count) { value.store(count, std::memory_order_release); }
  uint64_t Read() const { return value.load(std::memory_order_acquire); }

  std::atomic<uint64_t> value;
};

// What a rank brings to a barrier. The first cache line is all that a tiny call needs.
struct alignas(kFlagSpacing) Slot {
  std::atomic<uint64_t> epoch;  // Released last; acquired before anything else here is read.
  CallKey key;
  std::array<std::byte, 32> small_payload;
  std::array<std::byte, kSlotBytes> payload;
};
static_assert(offsetof(Slot, payload) == kCacheLineBytes);

struct RankState {
  std::array<Slot, 2> slots;  // Written by every rank in turn.
  // Of the same two barriers. Only a mismatch takes these from their owner's cache.
  std::array<CallDetails, 2> details;
  Flag staged;             // Rounds whose stage this rank has filled.
  Flag reduced;            // Rounds in which it has written its sums into its peers' stages.
  Flag released;           // Calls in which it is done with its peers' bucket memory.
  Flag sleeps;             // Odd while it sleeps.
  Flag finished;           // Collectives that it has completed.
  Flag started;            // Collectives that it has started, as of its last health check.
  Flag heartbeat;          // Its health checks.
  Flag closed;             // 1 once it has left.
  Flag destroyed;          // 1 once it can no longer shrink either.
  Flag last_vote;          // On a successor. Unlike the others, it is no count.
  Flag local_extent;       // Where the last of its local allocations so far has ended.
  Flag out_of_band_bytes;  // Written to its out-of-band buffer, after a failure.
  Flag reporter;           // In rank 0's block, set once by any rank: 1 + the first rank to fail.
  PeerMemory memory;
  size_t filled_stage_bytes;
  int32_t failure_code;
  std::array<char, 1020> failure_message;
};

struct alignas(kCacheLineBytes) Frame {
  std::atomic<uint64_t> number;  // Released last; acquired before the rest and the ring are read.
  Envelope envelope;
  // Of the payload in the ring. For a body, the number of its chunk: the sender's come first, and
  // then the receiver's.
  uint32_t place;
  uint32_t bytes;
  std::array<std::byte, 24> small_payload;
};
static_assert(sizeof(Frame) == kCacheLineBytes);

enum class ChunkState : uint8_t { kWithOwner, kBusy, kWithReceiver };

// Messages from the block's owner to one peer. Its frames follow it.
struct Pipe {
  Flag taken;  // Written by the receiver: frames that it is done with.
  // Whoever reads a chunk and does not refill it releases it; whoever fills one acquires it.
  alignas(kFlagSpacing) std::array<std::atomic<ChunkState>, kPipeChunks> chunks;
};

class Segment {
 public:
  // Maps every block and reserves this rank's. Nothing may be read until all ranks have done so.
  // Every rank must pass the same `crowded`: whether ranks outnumber cores.
  static absl::StatusOr<Segment> Open(SharedFile file, size_t offset, int rank, int size,
                                      bool crowded);

  int rank() const { return rank_; }
  int size() const { return size_; }
  const SharedFile& file() const { return file_; }
  // How much of a stage to fill in a round. The first rank decides, since all must agree.
  size_t stage_bytes() const { return StateOf(0).filled_stage_bytes; }
  // Of one pipe. Both are powers of two.
  size_t pipe_frames() const { return pipe_frames_; }
  size_t ring_bytes() const { return ring_bytes_; }
  size_t chunk_bytes() const { return std::min(64 * kKiB, ring_bytes_ / kPipeChunks); }

  RankState& StateOf(int rank) const { return *reinterpret_cast<RankState*>(Block(rank)); }
  Pipe& PipeBetween(int sender, int receiver) const {
    return *reinterpret_cast<Pipe*>(Block(sender) + sizeof(RankState) + receiver * PipeBytes());
  }
  Frame& FrameOf(Pipe& pipe, uint64_t number) const {
    return reinterpret_cast<Frame*>(&pipe + 1)[number & (pipe_frames_ - 1)];
  }
  std::byte* StageOf(int rank, uint64_t round) const {
    return Block(rank + 1) - (kStageCount - round % kStageCount) * stage_bytes_;
  }

  // In the file. A ring, or a pipe's chunks, take memory only once their sender uses them.
  size_t RingOffset(int sender, int receiver) const {
    return rings_offset_ + static_cast<size_t>(sender * size_ + receiver) * 2 * ring_bytes_;
  }
  size_t ChunksOffset(int sender, int receiver) const {
    return RingOffset(sender, receiver) + ring_bytes_;
  }
  size_t OutOfBandOffset() const { return RingOffset(size_, 0); }
  size_t ArenaOffset() const { return OutOfBandOffset() + size_ * kOutOfBandBytes; }

 private:
  explicit Segment(SharedFile file) : file_(std::move(file)) {}
  size_t PipeBytes() const { return sizeof(Pipe) + pipe_frames_ * sizeof(Frame); }
  std::byte* Block(int rank) const { return blocks_.data() + rank * block_bytes_; }

  SharedFile file_;
  Mapping blocks_;
  int rank_ = 0;
  int size_ = 0;
  size_t stage_bytes_ = 0;
  size_t pipe_frames_ = 0;
  size_t ring_bytes_ = 0;
  size_t block_bytes_ = 0;
  size_t rings_offset_ = 0;
};

}  // namespace fusecomm::shm
