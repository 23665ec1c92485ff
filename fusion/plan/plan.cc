#include "fusion/plan/plan.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <queue>

#include <bit>

#include "comm/core/text.h"

namespace fusecomm {
namespace {

absl::Status ValidateTensors(const std::vector<Tensor>& tensors) {
  if (tensors.empty() || tensors.size() > kMaxTensors) {
    return Invalid("there are ", tensors.size(), " tensors; a plan takes 1 to ", kMaxTensors);
  }
  if (const auto repeat = FindRepeatedName(tensors)) {
    return Invalid("two tensors are named '", tensors[repeat->first].name, "'");
  }
  size_t bytes = 0;
  for (const Tensor& tensor : tensors) {
    if (!IsValid(tensor.dtype)) {
      return Invalid("tensor '", tensor.name, "' has the unknown dtype ",
                     static_cast<int>(tensor.dtype));
    }
    bytes += std::min(tensor.count, kMaxBufferBytes + 1) * ElementBytes(tensor.dtype);
    if (bytes > kMaxBufferBytes) {
      return Invalid("tensor '", tensor.name, "' takes the total over the limit of ",
                     FormatBytes(kMaxBufferBytes));
    }
  }
  return absl::OkStatus();
}

absl::Status ValidatePolicy(const PlanPolicy& policy) {
  if (policy.bucket_bytes == 0) return Invalid("the bucket size must be at least 1 byte");
  if (policy.first_bucket_bytes > policy.bucket_bytes) {
    return Invalid("the first bucket (", FormatBytes(policy.first_bucket_bytes),
                   ") must not be larger than the others (", FormatBytes(policy.bucket_bytes), ")");
  }
  constexpr int kMostShards = 1 << 16;
  if (policy.shards < 1 || policy.shards > kMostShards) {
    return Invalid("sharding is ", policy.shards, "; it must be from 1 to ", kMostShards);
  }
  return absl::OkStatus();
}

// Largest first, each to the shard that has the least so far.
std::vector<int> AssignOwners(const std::vector<Tensor>& tensors, int shards) {
  const auto bytes = [&](size_t i) { return tensors[i].count * ElementBytes(tensors[i].dtype); };
  std::vector<size_t> by_size(tensors.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, std::greater(), bytes);
  using Load = std::pair<size_t, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int shard = 0; shard < shards; ++shard) loads.emplace(0, shard);
  std::vector<int> owners(tensors.size());
  for (const size_t tensor : by_size) {
    const auto [load, shard] = loads.top();
    loads.pop();
    loads.emplace(load + bytes(tensor), shard);
    owners[tensor] = shard;
  }
  return owners;
}

}  // namespace

// In one flat table, since a node for each name would take most of the time of planning.
std::optional<std::pair<size_t, size_t>> FindRepeatedName(const std::vector<Tensor>& tensors) {
  struct Slot {
    uint32_t hash;
    uint32_t number;  // From 1.
  };
  std::vector<uint32_t> hashes(tensors.size());
  std::ranges::transform(tensors, hashes.begin(), std::hash<std::string>(), &Tensor::name);
  std::vector<Slot> slots(std::bit_ceil(2 * tensors.size()));
  const size_t mask = slots.size() - 1;
  for (uint32_t i = 0; i < tensors.size(); ++i) {
    size_t at = hashes[i] & mask;
    for (; slots[at].number != 0; at = (at + 1) & mask) {
      const size_t earlier = slots[at].number - 1;
      if (slots[at].hash == hashes[i] && tensors[earlier].name == tensors[i].name)
        return {{earlier, i}};
    }
    slots[at] = {hashes[i], i + 1};
  }
  return std::nullopt;
}

size_t Bucket::ShardStart(int shard) const {
  return std::reduce(shard_counts.begin(), shard_counts.begin() + shard);
}

absl::StatusOr<Plan> Plan::Create(std::vector<Tensor> tensors, PlanPolicy policy) {
  FUSECOMM_RETURN_IF_ERROR(ValidateTensors(tensors));
  FUSECOMM_RETURN_IF_ERROR(ValidatePolicy(policy));
  Plan plan(std::move(tensors), std::move(policy));
  plan.FillBuckets();
  plan.LayOut();
  return plan;
}

absl::Status Plan::CheckTensor(size_t tensor) const {
  if (tensor < tensors_.size()) return absl::OkStatus();
  return Invalid("there is no tensor ", tensor, "; the last is ", tensors_.size() - 1);
}

absl::Status Plan::CheckBucket(size_t bucket) const {
  if (bucket < buckets_.size()) return absl::OkStatus();
  return Invalid("there is no bucket ", bucket, "; the last is ", buckets_.size() - 1);
}

size_t Plan::PaddedCount(size_t count, DType dtype) const {
  if (policy_.shards == 1 || policy_.whole_tensors) return count;
  return RoundUp(count, policy_.shards * kShardAlignmentBytes / ElementBytes(dtype));
}

void Plan::FillBuckets() {
  std::vector<std::pair<size_t, Bucket>> by_last_arrival;
  std::array<std::optional<size_t>, kDTypes.size()> open;
  auto next_cut = policy_.cuts.begin();
  for (size_t position = 0; position < tensors_.size(); ++position) {
    if (next_cut != policy_.cuts.end() && *next_cut == position) {
      open = {};
      ++next_cut;
    }
    const size_t index =
        policy_.order.empty() ? tensors_.size() - 1 - position : policy_.order[position];
    const Tensor& tensor = tensors_[index];
    const DType stored =
        policy_.accumulate_in_float32 && IsHalf(tensor.dtype) ? DType::kFloat32 : tensor.dtype;
    std::optional<size_t>& current = open[static_cast<size_t>(tensor.dtype)];
    const size_t bound = current == 0 && policy_.first_bucket_bytes > 0 ? policy_.first_bucket_bytes
                                                                        : policy_.bucket_bytes;
    if (!current ||
        PaddedCount(by_last_arrival[*current].second.count + tensor.count, tensor.dtype) *
                ElementBytes(stored) >
            bound) {
      current = by_last_arrival.size();
      by_last_arrival.emplace_back(0, Bucket{.tensor_dtype = tensor.dtype, .dtype = stored});
    }
    auto& [last_arrival, bucket] = by_last_arrival[*current];
    last_arrival = position;
    bucket.tensors.push_back(index);
    bucket.count += tensor.count;
  }
  std::ranges::sort(by_last_arrival, {}, [](const auto& entry) { return entry.first; });
  buckets_.reserve(by_last_arrival.size());
  for (auto& entry : by_last_arrival) buckets_.push_back(std::move(entry.second));
}

// Whole tensors lie grouped by owner, so that either kind of shard is one stretch of the bucket.
void Plan::LayOut() {
  const std::vector<int> owners =
      policy_.whole_tensors ? AssignOwners(tensors_, policy_.shards) : std::vector<int>();
  for (size_t index = 0; index < buckets_.size(); ++index) {
    Bucket& bucket = buckets_[index];
    bucket.count = PaddedCount(bucket.count, bucket.tensor_dtype);
    bucket.shard_counts.assign(policy_.shards,
                               policy_.whole_tensors ? 0 : bucket.count / policy_.shards);
    if (policy_.whole_tensors) {
      std::ranges::stable_sort(bucket.tensors, {}, [&](size_t tensor) { return owners[tensor]; });
      for (const size_t tensor : bucket.tensors)
        bucket.shard_counts[owners[tensor]] += tensors_[tensor].count;
    }
    size_t offset = 0;
    for (const size_t tensor : bucket.tensors) {
      placements_[tensor] = {index, offset};
      offset += tensors_[tensor].count;
    }
  }
}

std::vector<size_t> Plan::ByteOffsets(DType Bucket::* dtype) const {
  std::vector<size_t> offsets = {0};
  for (const Bucket& bucket : buckets_) {
    offsets.push_back(RoundUp(offsets.back() + bucket.count * ElementBytes(bucket.*dtype),
                              kBucketAlignmentBytes));
  }
  return offsets;
}

Plan::Slice Plan::SliceOf(size_t tensor, int shard) const {
  const Placement& placement = placements_[tensor];
  const Bucket& bucket = buckets_[placement.bucket];
  const size_t shard_start = bucket.ShardStart(shard);
  const size_t begin = std::max(placement.offset, shard_start);
  const size_t end =
      std::min(placement.offset + tensors_[tensor].count, shard_start + bucket.shard_counts[shard]);
  if (begin >= end) return {};
  return {.start = begin - placement.offset,
          .count = end - begin,
          .offset_in_shard = begin - shard_start};
}

uint64_t Plan::Fingerprint() const {
  uint64_t hash =
      MixHash(MixHash(policy_.shards, policy_.whole_tensors ? 1 : 0), policy_.bucket_bytes);
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const Bucket& bucket = buckets_[placements_[i].bucket];
    hash = MixHash(hash, tensors_[i].name);
    for (const size_t number :
         {tensors_[i].count, static_cast<size_t>(bucket.tensor_dtype),
          static_cast<size_t>(bucket.dtype), placements_[i].bucket, placements_[i].offset}) {
      hash = MixHash(hash, number);
    }
  }
  return hash;
}

}  // namespace fusecomm
