#include "comm/backend/shm/segment.h"

#include <algorithm>
#include <bit>

#include "comm/os/machine.h"

namespace fusecomm::shm {
namespace {

// A rank's pipes divide these between them, so that memory grows only with the number of ranks.
constexpr size_t kFramesARank = 2048;
constexpr size_t kRingBytesARank = 2 * kMiB;  // And as much for chunks.

// Small stages stay in a core's own cache. But when ranks take turns on a core, every round costs
// a context switch, and large stages need fewer.
size_t StageBytes(int size, bool crowded) {
  constexpr size_t kBytesAPeer = 64 * kKiB;
  constexpr size_t kLargest = kMiB;
  return crowded && size > 1 ? kLargest : std::min(std::max(size - 1, 1) * kBytesAPeer, kLargest);
}

// Even then, all ranks' stages should leave half of the cache that they share.
size_t FilledStageBytes(size_t stage_bytes, int size, bool crowded) {
  const size_t least = std::max(128 * kKiB, 16 * kKiB * size);
  const size_t fitting = LastLevelCacheBytes() / 2 / kStageCount / size;
  return crowded ? std::min(stage_bytes, std::max(least, fitting)) : stage_bytes;
}

}  // namespace

absl::StatusOr<Segment> Segment::Open(SharedFile file, size_t offset, int rank, int size,
                                      bool crowded) {
  Segment segment(std::move(file));
  segment.rank_ = rank;
  segment.size_ = size;
  segment.stage_bytes_ = StageBytes(size, crowded);
  segment.pipe_frames_ = std::min(kMostPipeFrames, std::bit_floor(kFramesARank / size));
  segment.ring_bytes_ = std::min(256 * kKiB, std::bit_floor(kRingBytesARank / size));
  segment.block_bytes_ = RoundUp(sizeof(RankState) + size * segment.PipeBytes(), kPageBytes) +
                         kStageCount * segment.stage_bytes_;
  segment.rings_offset_ = offset + size * segment.block_bytes_;
  FUSECOMM_ASSIGN_OR_RETURN(segment.blocks_,
                            segment.file_.Map(offset, size * segment.block_bytes_));
  FUSECOMM_RETURN_IF_ERROR(segment.file_.Reserve(offset + rank * segment.block_bytes_,
                                                 segment.block_bytes_, segment.Block(rank)));
  segment.StateOf(rank).memory = PeerMemory::OfThisProcess();
  segment.StateOf(rank).filled_stage_bytes = FilledStageBytes(segment.stage_bytes_, size, crowded);
  return segment;
}

}  // namespace fusecomm::shm
