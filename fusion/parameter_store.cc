#include "fusion/parameter_store.h"

#include <sys/mman.h>

#include "comm/core/text.h"
#include "fusion/reducer.h"

namespace fusecomm {
namespace {

absl::StatusOr<std::shared_ptr<std::byte>> AllocatePrivately(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  if (const size_t available = AvailableMemoryBytes(); bytes > available) {
    return Exhausted("the parameters need ", FormatBytes(bytes), ", but only ",
                     FormatBytes(available), " are available");
  }
  void* const data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return ErrnoError("allocate the parameters");
  madvise(data, bytes, MADV_HUGEPAGE);
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(data),
                                    [bytes](std::byte* owned) { munmap(owned, bytes); });
}

}  // namespace

absl::Status ParameterStore::Allocate(const std::shared_ptr<Communicator>& comm,
                                      MemoryKind memory) {
  if (memory != MemoryKind::kHost) {
    FUSECOMM_ASSIGN_OR_RETURN(memory_, AllocateBuckets(comm, offsets_.back(), memory));
    return absl::OkStatus();
  }
  // Not bucket memory, in which a forked writer of a checkpoint would see later steps.
  absl::StatusOr<std::shared_ptr<std::byte>> own = AllocatePrivately(offsets_.back());
  FUSECOMM_RETURN_IF_ERROR(ShareStatus(*comm, own.status()));
  memory_ = *std::move(own);
  return absl::OkStatus();
}

std::byte* ParameterStore::ViewOf(size_t tensor) const {
  const Placement& placement = plan_.PlacementOf(tensor);
  return memory_.get() + offsets_[placement.bucket] +
         placement.offset * ElementBytes(plan_.tensors()[tensor].dtype);
}

absl::Status ParameterStore::StartGathering(const BufferLocation& location) {
  if (group_ == nullptr) return absl::OkStatus();
  requests_.resize(plan_.buckets().size());
  for (size_t i = requests_.size(); i-- > 0;) {
    const Bucket& bucket = plan_.buckets()[i];
    std::byte* const whole = memory_.get() + offsets_[i];
    const std::string label = absl::StrCat("parameters of bucket ", i);
    Call call{.collective = Collective::kAllGather,
              .dtype = bucket.tensor_dtype,
              .in = whole + bucket.ShardStart(group_->rank()) * ElementBytes(bucket.tensor_dtype),
              .out = whole,
              .label = label};
    SetShardCounts(plan_, bucket, call);
    FUSECOMM_ASSIGN_OR_RETURN(requests_[i], group_->Start(call, {.location = location}));
  }
  return absl::OkStatus();
}

}  // namespace fusecomm
