#include "comm/memory/host/memory.h"

#include <algorithm>

#include "comm/memory/host/copy_list.h"
#include "comm/memory/host/reduce.h"

namespace fusecomm {
namespace {

class Host final : public Memory {
 public:
  int ordinal() const override { return -1; }
  bool free_may_block() const override { return false; }

  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(size_t bytes) const override {
    constexpr std::align_val_t kAlignment{256};
    return std::shared_ptr<std::byte>(static_cast<std::byte*>(operator new(bytes, kAlignment)),
                                      [](std::byte* owned) { operator delete(owned, kAlignment); });
  }

  absl::Status Copy(const CopyList& copies, void* /*stream*/) const override {
    for (Task task = kernels::RunCopies(copies); task.Step();) {
    }
    return absl::OkStatus();
  }

  absl::StatusOr<double> SumOfSquares(std::span<const Elements> ranges, void* /*stream*/) override {
    double sum = 0;
    for (const Elements& range : ranges) sum += kernels::SumOfSquares(range);
    return sum;
  }

  absl::StatusOr<bool> AreFinite(std::span<const Elements> ranges, void* /*stream*/) override {
    return std::ranges::all_of(ranges, [](const Elements& range) {
      return kernels::FindNonFinite(range.dtype, range.data, range.count) == range.count;
    });
  }
};

}  // namespace

Memory& HostMemory() {
  static constinit Host host;
  return host;
}

}  // namespace fusecomm
