#include "comm/backend/shm/arena.h"

#include <algorithm>

#include "comm/core/text.h"
#include "comm/os/machine.h"

namespace fusecomm::shm {

absl::StatusOr<std::unique_ptr<SharedAllocation>> Arena::Prepare(size_t bytes) {
  const size_t alignment = bytes >= kHugePageBytes / 2 ? kHugePageBytes : kPageBytes;
  const size_t part_bytes = RoundUp(std::max<size_t>(bytes, 1), alignment);
  const size_t total_bytes = part_bytes * segment_.size();
  const size_t offset = RoundUp(next_, alignment);
  next_ = offset + total_bytes;
  // Ranks reserve at the same time, so each must leave room for the others.
  if (const size_t available = AvailableMemoryBytes(); total_bytes > available) {
    return Exhausted(FormatBytes(total_bytes), " of memory are needed for ", segment_.size(),
                     " local ranks, but only ", FormatBytes(available), " are available");
  }
  FUSECOMM_ASSIGN_OR_RETURN(Mapping parts, segment_.file().Map(offset, total_bytes));
  return std::make_unique<SharedAllocation>(segment_, std::move(parts), offset, part_bytes);
}

absl::StatusOr<LocalArena*> Arena::OpenLocal() {
  if (LocalArena* const local = local_) return local;
  const MutexLock lock(local_mutex_);
  if (local_owner_ == nullptr) {
    FUSECOMM_ASSIGN_OR_RETURN(local_owner_, LocalArena::Open(segment_));
    local_ = local_owner_.get();
  }
  return local_owner_.get();
}

absl::StatusOr<std::shared_ptr<std::byte>> Arena::AllocateLocally(size_t bytes, bool may_reuse) {
  FUSECOMM_ASSIGN_OR_RETURN(LocalArena* const local, OpenLocal());
  return local->Allocate(segment_, bytes, may_reuse);
}

absl::StatusOr<std::byte*> Arena::ReachLocal(const Place& place) {
  FUSECOMM_ASSIGN_OR_RETURN(LocalArena* const local, OpenLocal());
  return local->Reach(segment_, place.offset);
}

std::byte* Arena::Reach(const Place& place) {
  if (place.allocation == 0) return nullptr;
  if (place.allocation == LocalArena::kFileOffset) return ReachLocal(place).value_or(nullptr);
  for (const auto& [address, each] : by_address_) {
    const auto& allocation = static_cast<const SharedAllocation&>(*each);
    if (allocation.id() == place.allocation) return allocation.parts() + place.offset;
  }
  return nullptr;
}

Arena::Location Arena::Locate(const void* data, size_t bytes) const {
  if (const LocalArena* const local = local_) {
    if (const std::optional<size_t> offset = local->OffsetOf(data))
      return {{LocalArena::kFileOffset, *offset}};
  }
  const auto after = by_address_.upper_bound(data);
  if (after == by_address_.begin()) return {};
  const auto& allocation = static_cast<const SharedAllocation&>(*std::prev(after)->second);
  const size_t offset =
      reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(allocation.memory.data());
  if (offset + bytes > allocation.memory.size()) return {};
  return {.place = {allocation.id(), allocation.own_offset() + offset},
          .parts = allocation.parts(),
          .part_bytes = allocation.memory.size()};
}

}  // namespace fusecomm::shm
