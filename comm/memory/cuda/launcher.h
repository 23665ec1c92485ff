// Launches the kernels. The GPU's context must be current.
#pragma once

#include <span>

#include "comm/core/copy_list.h"
#include "comm/memory/cuda/driver.h"
#include "comm/memory/cuda/kernel_params.h"

namespace fusecomm::cuda {

// The number of partial sums that AddSquares works on.
inline constexpr size_t kSquareSums = size_t{256} * kThreads;

class Launcher {
 public:
  // Loads every kernel now: loading one later could wait for a running collective.
  static absl::StatusOr<Launcher> Load(const Driver& driver);

  // One launch for up to 1,000 entries. Only floats can be scaled.
  absl::Status Copy(const CopyList& copies, Scaling scaling, Stream stream) const;
  absl::Status Scale(const Elements& target, const std::byte* source, Scaling scaling,
                     Stream stream) const;
  absl::Status Reduce(ReduceParams params, Stream stream) const;
  absl::Status AddSquares(std::span<const Elements> ranges, std::byte* sums, Stream stream) const;
  absl::Status Guard(GuardHead head, std::span<const Bytes> outputs, Stream stream) const;

 private:
  explicit Launcher(const Driver& driver) : driver_(&driver) {}

  absl::Status CopyEntries(TableHead head, std::span<const CopyList::Entry> entries,
                           Stream stream) const;
  absl::Status Launch(Function kernel, size_t blocks, Stream stream, void* first,
                      void* second = nullptr) const;

  const Driver* driver_;
  Function copy_short_ = nullptr;
  Function copy_long_ = nullptr;
  Function reduce_ = nullptr;
  Function squares_ = nullptr;
  Function guard_short_ = nullptr;
  Function guard_long_ = nullptr;
};

}  // namespace fusecomm::cuda
