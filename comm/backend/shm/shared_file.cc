#include "comm/backend/shm/shared_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "comm/core/text.h"
#include "comm/os/machine.h"

namespace fusecomm::shm {
namespace {

constexpr int kAdviseCollapse = 25;  // MADV_COLLAPSE, which older C libraries lack.

int Allocate(int fd, size_t offset, size_t bytes) {
  while (fallocate(fd, 0, static_cast<off_t>(offset), static_cast<off_t>(bytes)) != 0) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

absl::Status CheckAgainst(size_t available, size_t bytes) {
  constexpr size_t kSpareBytes = 4 * kMiB;  // For page tables, and for reporting the error.
  if (available > kSpareBytes && bytes <= available - kSpareBytes) return absl::OkStatus();
  return Exhausted(FormatBytes(bytes), " of shared memory are needed, but only ",
                   FormatBytes(available), " are available");
}

// Shared memory gets huge pages only when asked for one by one, and only where a page exists.
void TryHugePages(int fd, size_t offset, size_t bytes, std::byte* data) {
  if (offset % kHugePageBytes != 0) return;
  for (size_t at = 0; at + kHugePageBytes <= bytes; at += kHugePageBytes) {
    if (Allocate(fd, offset + at + kHugePageBytes - 1, 1) != 0) return;
    *static_cast<volatile std::byte*>(data + at + kHugePageBytes - 1) = std::byte{0};
    if (madvise(data + at, kHugePageBytes, kAdviseCollapse) != 0 && errno != EAGAIN) return;
  }
}

}  // namespace

absl::Status CheckAvailableMemory(size_t bytes) {
  return CheckAgainst(AvailableMemoryBytes(), bytes);
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, bytes_);
}

absl::StatusOr<SharedFile> SharedFile::Create() {
  Descriptor file(memfd_create("fusecomm", MFD_CLOEXEC));
  if (!file.valid()) return ErrnoError("create shared memory");
  fchmod(file.get(), S_IRUSR | S_IWUSR);
  return SharedFile(std::move(file));
}

absl::StatusOr<Mapping> SharedFile::Map(size_t offset, size_t bytes) const {
  const auto failure = [bytes] {
    const int error = errno;
    return ErrnoError(absl::StrCat("map ", FormatBytes(bytes), " of shared memory"), error);
  };
  // Huge pages need an aligned address, so map into a larger hole and trim it.
  void* hole = mmap(nullptr, bytes + kHugePageBytes, PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (hole == MAP_FAILED) return failure();
  const size_t lead = -reinterpret_cast<uintptr_t>(hole) % kHugePageBytes;
  Mapping mapping(static_cast<std::byte*>(hole) + lead, bytes);
  if (lead > 0) munmap(hole, lead);
  munmap(mapping.data() + bytes, kHugePageBytes - lead);
  if (mmap(mapping.data(), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd(),
           static_cast<off_t>(offset)) == MAP_FAILED) {
    return failure();
  }
  return mapping;
}

absl::Status SharedFile::Reserve(size_t offset, size_t bytes, std::byte* data) const {
  // Passing either limit would end the process, by SIGXFSZ or by the out-of-memory killer.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + bytes > limit.rlim_cur) {
    return Exhausted("shared memory needs a file size limit (ulimit -f) of ",
                     FormatBytes(offset + bytes), ", but it is ", FormatBytes(limit.rlim_cur));
  }
  // Other ranks may be doing the same. Each takes so small a share of what is left before it looks
  // again that together they cannot pass the limit.
  constexpr size_t kShares = 256;
  for (size_t done = 0; done < bytes;) {
    const size_t available = std::min(AvailableMemoryBytes(), SIZE_MAX / 2);
    const size_t unit = available / kShares >= kHugePageBytes / 2 && done % kHugePageBytes == 0
                            ? kHugePageBytes
                            : kPageBytes;
    const size_t piece = std::min(bytes - done, RoundUp(available / kShares + 1, unit));
    absl::Status status = CheckAgainst(available + done, bytes);
    if (status.ok()) {
      TryHugePages(fd(), offset + done, piece, data + done);
      if (const int error = Allocate(fd(), offset + done, piece); error != 0)
        status =
            ErrnoError(absl::StrCat("reserve ", FormatBytes(bytes), " of shared memory"), error);
    }
    if (!status.ok()) {
      Release(offset, bytes);
      return status;
    }
    done += piece;
  }
  return absl::OkStatus();
}

void SharedFile::Release(size_t offset, size_t bytes) const {
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
}

}  // namespace fusecomm::shm
