#include "comm/backend/shm/segment.h"

#include <algorithm>

namespace fusecomm::shm {
namespace {

// Small stages stay in a core's own cache. But when ranks take turns on a core, every round costs
// a context switch, and large stages need fewer.
size_t StageBytes(int size, bool crowded) {
  constexpr size_t kBytesAPeer = 64 * kKiB;
  constexpr size_t kLargest = kMiB;
  return crowded && size > 1 ? kLargest : std::min(std::max(size - 1, 1) * kBytesAPeer, kLargest);
}

}  // namespace

absl::StatusOr<Segment> Segment::Open(SharedFile file, int rank, int size, bool crowded) {
  Segment segment(std::move(file));
  segment.rank_ = rank;
  segment.size_ = size;
  segment.stage_bytes_ = StageBytes(size, crowded);
  segment.block_bytes_ = RoundUp(sizeof(RankState) + size * sizeof(Pipe), kPageBytes) +
                         kStageCount * segment.stage_bytes_;
  FUSECOMM_ASSIGN_OR_RETURN(segment.blocks_, segment.file_.Map(0, size * segment.block_bytes_));
  FUSECOMM_RETURN_IF_ERROR(segment.file_.Reserve(rank * segment.block_bytes_, segment.block_bytes_,
                                                 segment.Block(rank)));
  return segment;
}

}  // namespace fusecomm::shm
