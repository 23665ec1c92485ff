// The bucket plan: an immutable value, computed from a tensor list and a policy alone.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "comm/core/dtype.h"
#include "comm/core/numbers.h"
#include "comm/os/status.h"

namespace fusecomm {

inline constexpr size_t kDefaultBucketBytes = 32 * kMiB;
inline constexpr size_t kMaxTensors = 10'000'000;
// Shards that are slices start at multiples of this, as a GPU's vector loads need.
inline constexpr size_t kShardAlignmentBytes = 16;

struct Tensor {
  std::string name;
  size_t count = 0;
  DType dtype = DType::kFloat32;
};

// The positions of the first name that occurs again, and of its repeat. At most kMaxTensors.
std::optional<std::pair<size_t, size_t>> FindRepeatedName(const std::vector<Tensor>& tensors);

struct PlanPolicy {
  size_t bucket_bytes = kDefaultBucketBytes;
  size_t first_bucket_bytes = 0;  // A smaller bound for the first bucket; 0 for none.
  int shards = 1;
  // Shards are whole tensors rather than equal slices of each bucket.
  bool whole_tensors = false;
  bool accumulate_in_float32 = false;
  // The tensors in the order in which their gradients arrive. Empty: last to first.
  std::vector<size_t> order;
  // Ascending positions in that order at which every bucket ends, full or not.
  std::vector<size_t> cuts;
};

struct Bucket {
  DType tensor_dtype;
  DType dtype;                  // What it stores: wider if it accumulates in float32.
  std::vector<size_t> tensors;  // In the order in which they lie, without gaps.
  size_t count = 0;             // With the zeros that make its slices equal.
  std::vector<size_t> shard_counts;

  size_t bytes() const { return count * ElementBytes(dtype); }
  size_t ShardStart(int shard) const;
};

struct Placement {
  size_t bucket = 0;
  size_t offset = 0;  // In elements.
};

// Walks the tensors in arrival order with one open bucket for each dtype, and closes a bucket when
// the next tensor would take it over the bound. Only a lone tensor can exceed the bound. Buckets
// are in the order in which they fill.
class Plan {
 public:
  static absl::StatusOr<Plan> Create(std::vector<Tensor> tensors, PlanPolicy policy);

  const std::vector<Tensor>& tensors() const { return tensors_; }
  const PlanPolicy& policy() const { return policy_; }
  const std::vector<Bucket>& buckets() const { return buckets_; }
  const Placement& PlacementOf(size_t tensor) const { return placements_[tensor]; }
  absl::Status CheckTensor(size_t tensor) const;
  absl::Status CheckBucket(size_t bucket) const;

  // Where each bucket starts when they lie in one allocation, and at the end its size.
  std::vector<size_t> ByteOffsets(DType Bucket::* dtype) const;

  // The elements of `tensor` that belong to `shard`, and where they start within that shard.
  struct Slice {
    size_t start = 0;
    size_t count = 0;
    size_t offset_in_shard = 0;
  };
  Slice SliceOf(size_t tensor, int shard) const;

  // Equal for equal plans, in every process.
  uint64_t Fingerprint() const;

 private:
  Plan(std::vector<Tensor> tensors, PlanPolicy policy)
      : tensors_(std::move(tensors)), policy_(std::move(policy)), placements_(tensors_.size()) {}

  void FillBuckets();
  void LayOut();
  size_t PaddedCount(size_t count, DType dtype) const;

  std::vector<Tensor> tensors_;
  PlanPolicy policy_;
  std::vector<Bucket> buckets_;
  std::vector<Placement> placements_;
};

// Buckets start at multiples of this within their allocation.
inline constexpr size_t kBucketAlignmentBytes = 256;

}  // namespace fusecomm
