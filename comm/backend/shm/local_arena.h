// Bucket memory that a rank allocates by itself. Each has a vast range of the shared file, of which
// only what it uses takes memory. Ranks map as much of each other's range as has ever been in use.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>

#include "comm/backend/shm/segment.h"
#include "comm/os/mutex.h"

namespace fusecomm::shm {

// Any thread may use it. Offsets count from the start of the first rank's range.
class LocalArena : public std::enable_shared_from_this<LocalArena> {
 public:
  // Far beyond what collective allocations reach.
  static constexpr size_t kFileOffset = size_t{1} << 56;

  static absl::StatusOr<std::shared_ptr<LocalArena>> Open(const Segment& segment);

  // Zeroed. It outlasts the segment. After a failure a peer may still write to a freed range, so
  // the caller then says not to reuse any.
  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(const Segment& segment, size_t bytes,
                                                      bool may_reuse);

  // If it lies in one of this rank's allocations.
  std::optional<size_t> OffsetOf(const void* data) const;
  // In any rank's allocation. The address lasts as long as the arena.
  absl::StatusOr<std::byte*> Reach(const Segment& segment, size_t offset);

 private:
  static constexpr size_t kRangeBytes = size_t{1} << 49;

  // The start of a rank's range. A larger one takes its place, but pointers into it stay valid.
  struct Window {
    Mapping mapping;
    size_t bytes;
    std::unique_ptr<const Window> earlier;
  };
  struct Range {
    std::unique_ptr<const Window> owned;
    std::atomic<const Window*> latest = nullptr;  // Its release publishes the window.
  };

  LocalArena(SharedFile file, int rank, int size)
      : file_(std::move(file)), rank_(rank), ranges_(size) {}

  absl::StatusOr<std::byte*> MapAtLeast(int rank, size_t bytes);
  size_t Take(size_t bytes, bool may_reuse);
  void GiveBack(size_t start, size_t bytes);

  const SharedFile file_;
  const int rank_;
  Mutex mutex_;
  std::vector<Range> ranges_;
  std::map<size_t, size_t> gaps_ ABSL_GUARDED_BY(mutex_) = {{0, kRangeBytes}};  // Start and end.
  size_t ever_used_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fusecomm::shm
