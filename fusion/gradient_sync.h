// Reduces a model's gradients across data-parallel ranks, step after step, in fused buckets.
// capi/include/fusecomm/sync.h gives the contract of each method.
#pragma once

#include <condition_variable>
#include <memory>
#include <optional>
#include <vector>

#include "comm/os/mutex.h"
#include "fusion/gradient_store.h"
#include "fusion/non_finite_finder.h"
#include "fusion/parameter_store.h"
#include "fusion/readiness.h"
#include "fusion/reducer.h"
#include "fusion/sync_options.h"

namespace fusecomm {

class GradientSync {
 public:
  // Collective.
  static absl::StatusOr<std::unique_ptr<GradientSync>> Create(std::shared_ptr<Communicator> comm,
                                                              std::vector<Tensor> tensors,
                                                              SyncOptions options);
  ~GradientSync() { Drain().IgnoreError(); }

  const Plan& plan() const { return plan_; }
  const SyncOptions& options() const { return options_; }
  const std::shared_ptr<Communicator>& comm() const { return comm_; }
  Memory& memory() const { return *memory_; }
  // Collectives started for gradients and parameters so far.
  uint64_t collectives() const;

  absl::StatusOr<Elements> View(size_t tensor) const;
  absl::Status Bind(size_t tensor, void* data);
  absl::Status Zero();

  void SetStream(void* stream) { options_.location.stream = stream; }
  absl::Status SetMicroBatches(int count);
  absl::Status NextMicroBatch();
  absl::Status SetTokenCount(double tokens);

  absl::Status MarkReady(size_t tensor);
  absl::Status MarkStale(size_t tensor);
  absl::Status Add(size_t tensor, const void* gradient);
  absl::StatusOr<bool> IsReady(size_t bucket) const;
  absl::Status StartBucket(size_t bucket);
  // Null until the bucket's last collective has started.
  absl::StatusOr<RequestPtr> BucketRequest(size_t bucket) const;
  absl::Status Flush();
  absl::Status Finish();
  absl::Status Cancel();

  // These four are about the last finished step.
  absl::StatusOr<std::optional<NonFinite>> LastNonFinite() const;
  absl::StatusOr<double> Norm();
  absl::StatusOr<std::vector<Usage>> UsageOnAnyRank();
  absl::StatusOr<std::vector<int64_t>> LastArrivals() const;

  absl::Status GetResiduals(size_t tensor, float* of_partial, float* of_sum) const;
  absl::Status SetResiduals(size_t tensor, const float* of_partial, const float* of_sum);

  struct Shard {
    Plan::Slice slice;
    Elements gradient;
    std::byte* parameter;  // Of the slice; null without parameters.
  };
  absl::StatusOr<Shard> ShardOf(size_t tensor) const;
  absl::StatusOr<std::byte*> ParameterView(size_t tensor) const;
  absl::Status GatherParameters();
  absl::StatusOr<RequestPtr> ParameterRequest(size_t bucket) const;

  // Waits for what is still pending.
  absl::Status Drain();

 private:
  GradientSync(std::shared_ptr<Communicator> comm, Plan plan, SyncOptions options);
  absl::Status SetUp();

  bool sharded() const { return options_.plan.shards > 1; }
  absl::Status CheckBound(size_t tensor) const;
  absl::Status CheckParameters() const;
  absl::Status CheckResiduals(size_t tensor, const float* of_partial, const float* of_sum) const;
  absl::Status ZeroWhere(absl::FunctionRef<bool(size_t tensor)> wanted);
  Weighting CurrentWeighting() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Deliver(size_t tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WantFullBuckets() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Reducer::Started> StartReducing(size_t bucket, Weighting weighting);
  absl::Status FindNonFinite() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status StartWanted() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Communicator> comm_;
  const Plan plan_;
  SyncOptions options_;
  Memory* memory_ = nullptr;
  GradientStore store_;
  std::unique_ptr<Quantisation> quantisation_;  // Null unless int8 crosses between hosts.
  std::unique_ptr<Reducer> reducer_;
  std::unique_ptr<NonFiniteFinder> finder_;  // Null without that option.
  std::optional<ParameterStore> parameters_;

  mutable Mutex mutex_;
  ReadinessTracker readiness_ ABSL_GUARDED_BY(mutex_);
  std::optional<double> total_tokens_ ABSL_GUARDED_BY(mutex_);
  // The buckets to start, in order, and how many of them have been. One thread at a time starts
  // them, without the mutex, because starting may run callbacks that call back in.
  std::vector<size_t> wanted_ ABSL_GUARDED_BY(mutex_);
  std::vector<bool> is_wanted_ ABSL_GUARDED_BY(mutex_);
  size_t started_ ABSL_GUARDED_BY(mutex_) = 0;
  bool starting_ ABSL_GUARDED_BY(mutex_) = false;
  std::condition_variable_any done_starting_;
  std::vector<RequestPtr> in_flight_ ABSL_GUARDED_BY(mutex_);
  std::vector<RequestPtr> results_ ABSL_GUARDED_BY(mutex_);
  std::optional<NonFinite> non_finite_ ABSL_GUARDED_BY(mutex_);
  uint64_t collectives_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fusecomm
