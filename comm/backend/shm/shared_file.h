// The memory that one communicator's local ranks share: a sparse file that never has a name, so
// that a crash leaves nothing behind and the size of /dev/shm does not matter.
#pragma once

#include <cstddef>
#include <utility>

#include "comm/core/numbers.h"
#include "comm/os/descriptor.h"
#include "comm/os/status.h"

namespace fusecomm::shm {

// At least as large as the pages of any supported machine.
inline constexpr size_t kPageBytes = 64 * kKiB;
inline constexpr size_t kHugePageBytes = 2 * kMiB;

class Mapping {
 public:
  Mapping() = default;
  Mapping(std::byte* data, size_t bytes) : data_(data), bytes_(bytes) {}
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return data_; }

 private:
  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
};

// An error unless the machine and this process's control groups have that much to spare.
absl::Status CheckAvailableMemory(size_t bytes);

// Offsets and lengths are multiples of kPageBytes.
class SharedFile {
 public:
  static absl::StatusOr<SharedFile> Create();
  explicit SharedFile(Descriptor file) : file_(std::move(file)) {}

  int fd() const { return file_.get(); }

  // Only what some rank has reserved may be touched.
  absl::StatusOr<Mapping> Map(size_t offset, size_t bytes) const;

  // Backs the range, which is mapped at `data`, with zeroed memory near this core, so that running
  // out is an error now and not a signal later.
  absl::Status Reserve(size_t offset, size_t bytes, std::byte* data) const;

  void Release(size_t offset, size_t bytes) const;

 private:
  Descriptor file_;
};

}  // namespace fusecomm::shm
