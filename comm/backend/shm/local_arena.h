// Bucket memory that a rank allocates by itself. Each has a vast range of the shared file, of which
// only what it uses takes memory, and maps those of all local ranks.
#pragma once

#include <atomic>
#include <memory>

#include "comm/backend/shm/segment.h"

namespace fusecomm::shm {

class LocalArena : public std::enable_shared_from_this<LocalArena> {
 public:
  // Far beyond what collective allocations reach.
  static constexpr size_t kFileOffset = size_t{1} << 56;

  static absl::StatusOr<std::shared_ptr<LocalArena>> Open(const Segment& segment);

  // Zeroed. It outlasts the segment. As in the arena, no range is used twice.
  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(size_t bytes);

  std::byte* parts() const { return parts_.data(); }
  std::span<std::byte> own_part() const { return own_part_; }

 private:
  LocalArena(SharedFile file, Mapping parts, std::span<std::byte> own_part)
      : file_(std::move(file)), parts_(std::move(parts)), own_part_(own_part) {}

  SharedFile file_;
  Mapping parts_;
  std::span<std::byte> own_part_;
  std::atomic<size_t> used_ = 0;
};

}  // namespace fusecomm::shm
