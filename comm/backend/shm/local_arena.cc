#include "comm/backend/shm/local_arena.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "comm/core/text.h"
#include "comm/os/machine.h"

namespace fusecomm::shm {

absl::StatusOr<std::shared_ptr<LocalArena>> LocalArena::Open(const Segment& segment) {
  Descriptor file(fcntl(segment.file().fd(), F_DUPFD_CLOEXEC, 0));
  if (!file.valid()) return ErrnoError("keep shared memory open");
  return std::shared_ptr<LocalArena>(
      new LocalArena(SharedFile(std::move(file)), segment.rank(), segment.size()));
}

absl::StatusOr<std::byte*> LocalArena::MapAtLeast(int rank, size_t bytes) {
  Range& range = ranges_[rank];
  const Window* latest = range.latest.load(std::memory_order_acquire);
  if (latest != nullptr && latest->bytes >= bytes) return latest->mapping.data();

  const MutexLock lock(mutex_);
  const size_t had = range.owned != nullptr ? range.owned->bytes : 0;
  if (had < bytes) {
    // Growing by half keeps all the windows together within three times the last.
    bytes = RoundUp(std::max(bytes, had + had / 2), kHugePageBytes);
    FUSECOMM_ASSIGN_OR_RETURN(Mapping mapping, file_.Map(kFileOffset + rank * kRangeBytes, bytes));
    madvise(mapping.data(), bytes, MADV_DONTDUMP);  // A core dump would fill its gaps.
    range.owned.reset(new Window{std::move(mapping), bytes, std::move(range.owned)});
    range.latest.store(range.owned.get(), std::memory_order_release);
  }
  return range.owned->mapping.data();
}

// The lowest gap that fits, which keeps the windows small.
size_t LocalArena::Take(size_t bytes, bool may_reuse) {
  const size_t alignment = bytes >= kHugePageBytes / 2 ? kHugePageBytes : kPageBytes;
  const MutexLock lock(mutex_);
  for (const auto& gap : gaps_) {
    const auto [begin, end] = gap;
    const size_t start = RoundUp(std::max(begin, may_reuse ? 0 : ever_used_), alignment);
    if (start + bytes > end) continue;
    gaps_.erase(begin);
    if (begin < start) gaps_[begin] = start;
    if (start + bytes < end) gaps_[start + bytes] = end;
    ever_used_ = std::max(ever_used_, start + bytes);
    return start;
  }
  throw std::bad_alloc();
}

void LocalArena::GiveBack(size_t start, size_t bytes) {
  const MutexLock lock(mutex_);
  size_t end = start + bytes;
  if (const auto following = gaps_.extract(end)) end = following.mapped();
  const auto next = gaps_.lower_bound(start);
  const bool joins = next != gaps_.begin() && std::prev(next)->second == start;
  gaps_[joins ? std::prev(next)->first : start] = end;
}

absl::StatusOr<std::shared_ptr<std::byte>> LocalArena::Allocate(const Segment& segment,
                                                                size_t bytes, bool may_reuse) {
  FUSECOMM_RETURN_IF_ERROR(CheckAvailableMemory(bytes));
  bytes = RoundUp(std::max<size_t>(bytes, 1), kPageBytes);
  const size_t start = Take(bytes, may_reuse);
  const size_t offset = kFileOffset + rank_ * kRangeBytes + start;
  const absl::StatusOr<std::byte*> window = MapAtLeast(rank_, start + bytes);
  if (const absl::Status status =
          window.ok() ? file_.Reserve(offset, bytes, *window + start) : window.status();
      !status.ok()) {
    GiveBack(start, bytes);
    return status;
  }
  {
    const MutexLock lock(mutex_);
    Flag& extent = segment.StateOf(rank_).local_extent;
    extent.Raise(std::max<size_t>(extent.Read(), start + bytes));
  }
  return std::shared_ptr<std::byte>(*window + start,
                                    [arena = shared_from_this(), start, offset, bytes,
                                     generation = ForkGeneration()](std::byte* freed) {
                                      if (generation != ForkGeneration()) return;
                                      // UCX watches this call, but would keep the pages of a
                                      // punched hole pinned.
                                      madvise(freed, bytes, MADV_DONTNEED);
                                      arena->file_.Release(offset, bytes);
                                      arena->GiveBack(start, bytes);
                                    });
}

std::optional<size_t> LocalArena::OffsetOf(const void* data) const {
  for (const Window* window = ranges_[rank_].latest.load(std::memory_order_acquire);
       window != nullptr; window = window->earlier.get()) {
    const size_t offset =
        reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(window->mapping.data());
    if (offset < window->bytes) return rank_ * kRangeBytes + offset;
  }
  return std::nullopt;
}

absl::StatusOr<std::byte*> LocalArena::Reach(const Segment& segment, size_t offset) {
  const auto rank = static_cast<int>(offset / kRangeBytes);
  FUSECOMM_ASSIGN_OR_RETURN(std::byte* const window,
                            MapAtLeast(rank, segment.StateOf(rank).local_extent.Read()));
  return window + offset % kRangeBytes;
}

}  // namespace fusecomm::shm
