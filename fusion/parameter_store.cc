#include "fusion/parameter_store.h"

#include "fusion/reducer.h"

namespace fusecomm {

absl::Status ParameterStore::Allocate(const std::shared_ptr<Communicator>& comm,
                                      MemoryKind memory) {
  FUSECOMM_ASSIGN_OR_RETURN(memory_, AllocateBuckets(comm, offsets_.back(), memory));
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
