// Bucket memory: allocations of which every local rank has a part, and maps all the parts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "comm/backend/backend.h"
#include "comm/backend/shm/local_arena.h"
#include "comm/os/mutex.h"

namespace fusecomm::shm {

// An address in bucket memory, in terms that peers understand.
struct Place {
  uint64_t allocation = 0;  // 0: not in bucket memory.
  uint64_t offset = 0;      // From the start of the first rank's part.
};

class SharedAllocation final : public Allocation {
 public:
  SharedAllocation(const Segment& segment, Mapping parts, size_t file_offset, size_t part_bytes)
      : segment_(segment), parts_(std::move(parts)), id_(file_offset) {
    memory = {parts_.data() + segment.rank() * part_bytes, part_bytes};
  }
  SharedAllocation(const SharedAllocation&) = delete;
  ~SharedAllocation() override {
    registration = nullptr;
    segment_.file().Release(id_ + own_offset(), memory.size());
  }

  // Until this succeeds, the part has addresses but no memory.
  absl::Status Reserve() const {
    return segment_.file().Reserve(id_ + own_offset(), memory.size(), memory.data());
  }

  uint64_t id() const { return id_; }
  std::byte* parts() const { return parts_.data(); }
  size_t own_offset() const { return memory.data() - parts(); }

  std::shared_ptr<void> registration;  // With the network.

 private:
  const Segment& segment_;
  Mapping parts_;
  uint64_t id_;
};

class Arena {
 public:
  explicit Arena(const Segment& segment) : segment_(segment), next_(segment.ArenaOffset()) {}

  // All local ranks call this with the same sizes in the same order. It may run beside the
  // other methods. A range of the file is never used twice, so a late write by a peer of a
  // failed communicator harms nothing.
  absl::StatusOr<std::unique_ptr<SharedAllocation>> Prepare(size_t bytes);

  // From any thread. As LocalArena::Allocate().
  absl::StatusOr<std::shared_ptr<std::byte>> AllocateLocally(size_t bytes, bool may_reuse);

  Allocations& allocations() { return by_address_; }

  struct Location {
    Place place;
    std::byte* parts = nullptr;  // Unless it is local: add any rank's offset to reach its buffer.
    size_t part_bytes = 0;
  };
  Location Locate(const void* data, size_t bytes) const;
  // Any local rank's place. Null if this rank cannot map it.
  std::byte* Reach(const Place& place);
  // The same, for a peer's place in the allocation of `own`.
  absl::StatusOr<std::byte*> Reach(const Location& own, const Place& theirs) {
    return own.parts != nullptr ? own.parts + theirs.offset : ReachLocal(theirs);
  }

 private:
  absl::StatusOr<LocalArena*> OpenLocal();
  absl::StatusOr<std::byte*> ReachLocal(const Place& place);

  const Segment& segment_;
  size_t next_;
  Allocations by_address_;
  Mutex local_mutex_;
  std::shared_ptr<LocalArena> local_owner_ ABSL_GUARDED_BY(local_mutex_);
  std::atomic<LocalArena*> local_ = nullptr;
};

}  // namespace fusecomm::shm
