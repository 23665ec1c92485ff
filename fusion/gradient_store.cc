#include "fusion/gradient_store.h"

#include <algorithm>

namespace fusecomm {

GradientStore::GradientStore(const Plan& plan, const SyncOptions& options, bool in_bucket_memory)
    : plan_(plan),
      options_(options),
      in_bucket_memory_(in_bucket_memory),
      homes_(plan.tensors().size()),
      packs_(plan.buckets().size()),
      unpacks_(plan.buckets().size()) {}

bool GradientStore::NeedsStaging(const Bucket& bucket) const {
  const bool one_piece =
      !options_.bound || (!in_bucket_memory_ && bucket.tensors.size() == 1 &&
                          plan_.tensors()[bucket.tensors[0]].count == bucket.count);
  return !one_piece || options_.WireDTypeOf(bucket) != bucket.dtype;
}

absl::Status GradientStore::Allocate(const std::shared_ptr<Communicator>& comm) {
  size_t staging_bytes = 0;
  for (const Bucket& bucket : plan_.buckets()) {
    if (!NeedsStaging(bucket)) continue;
    staging_bytes =
        std::max(staging_bytes, bucket.count * ElementBytes(options_.WireDTypeOf(bucket)));
  }
  if (staging_bytes > 0) {
    FUSECOMM_ASSIGN_OR_RETURN(staging_,
                              AllocateBuckets(comm, staging_bytes, options_.location.memory));
  }
  if (options_.bound) return absl::OkStatus();

  const std::vector<size_t> offsets = plan_.ByteOffsets(&Bucket::dtype);
  FUSECOMM_ASSIGN_OR_RETURN(buckets_,
                            AllocateBuckets(comm, offsets.back(), options_.location.memory));
  for (size_t tensor = 0; tensor < homes_.size(); ++tensor) {
    const Placement& placement = plan_.PlacementOf(tensor);
    homes_[tensor] = buckets_.get() + offsets[placement.bucket] +
                     placement.offset * ElementBytes(plan_.buckets()[placement.bucket].dtype);
  }
  return absl::OkStatus();
}

Elements GradientStore::HomeOf(size_t tensor) const {
  return {homes_[tensor], plan_.tensors()[tensor].count,
          plan_.buckets()[plan_.PlacementOf(tensor).bucket].dtype};
}

GradientStore::BucketBuffer GradientStore::BufferOf(size_t bucket) {
  const Bucket& planned = plan_.buckets()[bucket];
  if (!NeedsStaging(planned))
    return {.elements = {homes_[planned.tensors[0]], planned.count, planned.dtype},
            .tensors = planned.tensors.size()};

  const DType wire = options_.WireDTypeOf(planned);
  CopyList& pack = packs_[bucket];
  CopyList& unpack = unpacks_[bucket];
  pack.from = unpack.to = planned.dtype;
  pack.to = unpack.from = wire;
  pack.entries.clear();
  unpack.entries.clear();
  pack.bytes_until_read = unpack.bytes_until_read = planned.count * ElementBytes(wire);
  size_t filled = 0;
  for (const size_t tensor : planned.tensors) {
    const Elements home = HomeOf(tensor);
    std::byte* const staged = staging_.get() + filled * ElementBytes(wire);
    pack.entries.push_back({home.data, staged, home.count});
    unpack.entries.push_back({staged, home.data, home.count});
    filled += home.count;
  }
  pack.entries.push_back(
      {nullptr, staging_.get() + filled * ElementBytes(wire), planned.count - filled});
  return {.elements = {staging_.get(), planned.count, wire},
          .pack = &pack,
          .unpack = &unpack,
          .tensors = planned.tensors.size()};
}

}  // namespace fusecomm
