#include "comm/backend/shm/local_arena.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "comm/core/text.h"
#include "comm/os/machine.h"

namespace fusecomm::shm {

absl::StatusOr<std::shared_ptr<LocalArena>> LocalArena::Open(const Segment& segment) {
  // A process has 128 TiB of addresses, for many communicators.
  constexpr size_t kMostInAll = size_t{4} << 40;
  constexpr size_t kMostInAPart = size_t{256} << 30;
  const size_t part_bytes =
      std::min(kMostInAPart, RoundDown(kMostInAll / segment.size(), kHugePageBytes));
  Descriptor file(fcntl(segment.file().fd(), F_DUPFD_CLOEXEC, 0));
  if (!file.valid()) return ErrnoError("keep shared memory open");
  FUSECOMM_ASSIGN_OR_RETURN(Mapping parts,
                            segment.file().Map(kFileOffset, part_bytes * segment.size()));
  madvise(parts.data(), part_bytes * segment.size(),
          MADV_DONTDUMP);  // A core dump would fill it all.
  const std::span own(parts.data() + segment.rank() * part_bytes, part_bytes);
  return std::shared_ptr<LocalArena>(
      new LocalArena(SharedFile(std::move(file)), std::move(parts), own));
}

absl::StatusOr<std::shared_ptr<std::byte>> LocalArena::Allocate(size_t bytes) {
  const size_t alignment = bytes >= kHugePageBytes / 2 ? kHugePageBytes : kPageBytes;
  size_t used = used_;
  size_t start = 0;
  do {
    start = RoundUp(used, alignment);
    if (bytes >= own_part_.size() - start) {
      return Exhausted("a rank's local allocations from one communicator may add up to ",
                       FormatBytes(own_part_.size()), ", the freed ones too; keep and reuse them");
    }
  } while (
      !used_.compare_exchange_weak(used, start + RoundUp(std::max<size_t>(bytes, 1), kPageBytes)));

  bytes = RoundUp(std::max<size_t>(bytes, 1), kPageBytes);
  std::byte* const data = own_part_.data() + start;
  const size_t offset = kFileOffset + (data - parts());
  FUSECOMM_RETURN_IF_ERROR(file_.Reserve(offset, bytes, data));
  return std::shared_ptr<std::byte>(data, [arena = shared_from_this(), offset, bytes,
                                           generation = ForkGeneration()](std::byte* freed) {
    if (generation != ForkGeneration()) return;
    // UCX watches this call, but would keep the pages of a punched hole pinned.
    madvise(freed, bytes, MADV_DONTNEED);
    arena->file_.Release(offset, bytes);
  });
}

}  // namespace fusecomm::shm
