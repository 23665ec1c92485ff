#include "fusion/reducer.h"

namespace fusecomm {
namespace {

// Buckets of equal size that ranks start in different orders must not be mistaken for each other.
std::string LabelOf(size_t bucket) { return absl::StrCat("bucket ", bucket); }

class ReplicatedReducer : public Reducer {
 public:
  ReplicatedReducer(Communicator& comm, const SyncOptions& options, GradientStore& store,
                    const Quantisation* quantisation)
      : comm_(comm), options_(options), store_(store), quantisation_(quantisation) {}

  absl::StatusOr<Started> Start(size_t bucket, Weighting weighting,
                                NonFiniteWatcher* watcher) override {
    const GradientStore::BucketBuffer source = store_.BufferOf(bucket);
    const Destination destination = DestinationOf(bucket, source);
    const std::string label = LabelOf(bucket);
    Call call{.collective = Collective::kAllReduce,
              .dtype = source.elements.dtype,
              .op = weighting.average ? Op::kAvg : Op::kSum,
              .in = source.elements.data,
              .out = destination.data,
              .count = source.elements.count,
              .scale = weighting.scale,
              .label = label,
              .watcher = watcher};
    if (quantisation_ != nullptr) call.stripes = quantisation_->StripesOf(bucket);
    FUSECOMM_ASSIGN_OR_RETURN(RequestPtr reduced,
                              comm_.Start(call, {.location = options_.location,
                                                 .before = source.pack,
                                                 .after = destination.unpack,
                                                 .fused_tensors = source.tensors}));
    return Started{.result = std::move(reduced), .first_bucket = bucket, .buckets = 1};
  }

  Elements ResultOf(size_t tensor) const override { return store_.HomeOf(tensor); }

 protected:
  struct Destination {
    std::byte* data;
    const CopyList* unpack;
  };
  virtual Destination DestinationOf(size_t /*bucket*/,
                                    const GradientStore::BucketBuffer& source) const {
    return {source.elements.data, source.unpack};
  }

 private:
  Communicator& comm_;
  const SyncOptions& options_;
  GradientStore& store_;
  const Quantisation* quantisation_;
};

// Its memory has room for any one bucket's result, and then this rank's shards.
class QuantisedShardsReducer final : public ReplicatedReducer {
 public:
  QuantisedShardsReducer(Communicator& comm, const Plan& plan, const SyncOptions& options,
                         GradientStore& store, const Quantisation& quantisation)
      : ReplicatedReducer(comm, options, store, &quantisation),
        plan_(plan),
        shard_(options.shard_group->rank()) {}

  absl::Status Allocate(const std::shared_ptr<Communicator>& comm) {
    size_t bytes = 0;
    for (const Bucket& bucket : plan_.buckets()) bytes = std::max(bytes, bucket.bytes());
    std::vector<size_t> offsets;
    for (const Bucket& bucket : plan_.buckets()) {
      offsets.push_back(RoundUp(bytes, kBucketAlignmentBytes));
      // The longest shard's size, since all ranks must allocate alike.
      bytes = offsets.back() + std::ranges::max(bucket.shard_counts) * ElementBytes(bucket.dtype);
    }
    FUSECOMM_ASSIGN_OR_RETURN(memory_, AllocateBuckets(comm, bytes, MemoryKind::kHost));
    for (const Bucket& bucket : plan_.buckets()) {
      const CopyList::Entry own{
          memory_.get() + bucket.ShardStart(shard_) * ElementBytes(bucket.dtype),
          memory_.get() + offsets[keeps_.size()], bucket.shard_counts[shard_]};
      keeps_.push_back({.from = bucket.dtype, .to = bucket.dtype, .entries = {own}});
    }
    return absl::OkStatus();
  }

  Elements ResultOf(size_t tensor) const override {
    const Plan::Slice slice = plan_.SliceOf(tensor, shard_);
    const CopyList& keep = keeps_[plan_.PlacementOf(tensor).bucket];
    return {keep.entries[0].to + slice.offset_in_shard * ElementBytes(keep.to), slice.count,
            keep.to};
  }

 private:
  Destination DestinationOf(size_t bucket,
                            const GradientStore::BucketBuffer& /*source*/) const override {
    return {memory_.get(), &keeps_[bucket]};
  }

  const Plan& plan_;
  const int shard_;
  BucketMemory memory_;
  std::vector<CopyList> keeps_;  // By bucket.
};

// This rank's shards of consecutive buckets lie end to end, in runs of one dtype within the bucket
// size. So one all-reduce covers a run, with no further copy.
class ShardedReducer final : public Reducer {
 public:
  ShardedReducer(const Plan& plan, const SyncOptions& options, GradientStore& store)
      : plan_(plan), options_(options), store_(store), shard_(options.shard_group->rank()) {}

  absl::Status Allocate() {
    const std::vector<Bucket>& buckets = plan_.buckets();
    for (size_t i = 0; i < buckets.size(); ++i) {
      const size_t count = buckets[i].shard_counts[shard_];
      if (runs_.empty() || runs_.back().dtype != buckets[i].dtype ||
          (runs_.back().count + count) * ElementBytes(buckets[i].dtype) >
              plan_.policy().bucket_bytes) {
        runs_.push_back({.dtype = buckets[i].dtype,
                         .wire = options_.WireDTypeOf(buckets[i]),
                         .first_bucket = i});
      }
      shards_.push_back({runs_.size() - 1, runs_.back().count});
      runs_.back().count += count;
      ++runs_.back().buckets;
    }
    size_t bytes = 0;
    const auto take = [&](size_t count, DType dtype) {
      return std::exchange(bytes,
                           RoundUp(bytes + count * ElementBytes(dtype), kBucketAlignmentBytes));
    };
    for (Run& run : runs_) {
      run.offset = take(run.count, run.dtype);
      run.wire_offset = run.wire == run.dtype ? run.offset : take(run.count, run.wire);
    }
    FUSECOMM_ASSIGN_OR_RETURN(
        memory_, AllocateBuckets(options_.replica_group, bytes, options_.location.memory));
    for (Run& run : runs_) {
      run.widen = {
          .from = run.wire,
          .to = run.dtype,
          .entries = {{memory_.get() + run.wire_offset, memory_.get() + run.offset, run.count}}};
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Started> Start(size_t bucket, Weighting weighting,
                                NonFiniteWatcher* watcher) override {
    Communicator& shard_group = *options_.shard_group;
    Communicator& replica_group = *options_.replica_group;
    const Bucket& planned = plan_.buckets()[bucket];
    const GradientStore::BucketBuffer source = store_.BufferOf(bucket);
    Run& run = runs_[shards_[bucket].run];
    std::byte* const wire = memory_.get() + run.wire_offset;
    const bool has_second_step = replica_group.size() > 1 || run.wire != run.dtype;

    const std::string label = LabelOf(bucket);
    Call scatter{.collective = Collective::kReduceScatter,
                 .dtype = run.wire,
                 .in = source.elements.data,
                 .out = wire + shards_[bucket].offset * ElementBytes(run.wire),
                 .label = label,
                 .watcher = watcher};
    SetShardCounts(plan_, planned, scatter);
    Call across{.collective = Collective::kAllReduce,
                .dtype = run.wire,
                .in = wire,
                .out = wire,
                .count = run.count};
    // One of the two steps does all the scaling: the last, unless 16-bit sums could overflow first.
    const bool scale_first = IsHalf(run.wire) || !has_second_step;
    Call& scaling = scale_first ? scatter : across;
    scaling.op = weighting.average ? Op::kAvg : Op::kSum;
    scaling.scale = weighting.scale /
                    (weighting.average ? (scale_first ? replica_group : shard_group).size() : 1);

    FUSECOMM_ASSIGN_OR_RETURN(const RequestPtr scattered,
                              shard_group.Start(scatter, {.location = options_.location,
                                                          .before = source.pack,
                                                          .fused_tensors = source.tensors}));
    if (!has_second_step) return Started{.result = scattered, .first_bucket = bucket, .buckets = 1};
    if (++run.scattered < run.buckets) return Started{.first_step = scattered};

    run.scattered = 0;
    const std::string run_label = LabelOf(run.first_bucket);
    across.label = run_label;
    FUSECOMM_ASSIGN_OR_RETURN(
        const RequestPtr reduced,
        replica_group.Start(across, {.location = options_.location,
                                     .prerequisite = scattered,
                                     .after = run.wire == run.dtype ? nullptr : &run.widen}));
    return Started{scattered, reduced, run.first_bucket, run.buckets};
  }

  Elements ResultOf(size_t tensor) const override {
    const Plan::Slice slice = plan_.SliceOf(tensor, shard_);
    const Shard& shard = shards_[plan_.PlacementOf(tensor).bucket];
    const Run& run = runs_[shard.run];
    return {memory_.get() + run.offset +
                (shard.offset + slice.offset_in_shard) * ElementBytes(run.dtype),
            slice.count, run.dtype};
  }

 private:
  struct Run {
    DType dtype;
    DType wire;
    size_t first_bucket;
    size_t buckets = 0;
    size_t count = 0;
    size_t offset = 0;  // In bytes, like the next.
    size_t wire_offset = 0;
    CopyList widen;
    size_t scattered = 0;  // Of its buckets, in this step.
  };
  struct Shard {
    size_t run;
    size_t offset;  // In elements.
  };

  const Plan& plan_;
  const SyncOptions& options_;
  GradientStore& store_;
  const int shard_;
  std::vector<Run> runs_;
  std::vector<Shard> shards_;  // By bucket.
  BucketMemory memory_;
};

}  // namespace

void SetShardCounts(const Plan& plan, const Bucket& bucket, Call& call) {
  if (plan.policy().whole_tensors) {
    call.counts = bucket.shard_counts;
  } else {
    call.count = bucket.shard_counts[0];
  }
}

std::unique_ptr<Reducer> MakeReplicatedReducer(Communicator& comm, const SyncOptions& options,
                                               GradientStore& store,
                                               const Quantisation* quantisation) {
  return std::make_unique<ReplicatedReducer>(comm, options, store, quantisation);
}

absl::StatusOr<std::unique_ptr<Reducer>> MakeQuantisedShardsReducer(
    const std::shared_ptr<Communicator>& comm, const Plan& plan, const SyncOptions& options,
    GradientStore& store, const Quantisation& quantisation) {
  auto reducer =
      std::make_unique<QuantisedShardsReducer>(*comm, plan, options, store, quantisation);
  FUSECOMM_RETURN_IF_ERROR(reducer->Allocate(comm));
  return reducer;
}

absl::StatusOr<std::unique_ptr<Reducer>> MakeShardedReducer(const Plan& plan,
                                                            const SyncOptions& options,
                                                            GradientStore& store) {
  auto reducer = std::make_unique<ShardedReducer>(plan, options, store);
  FUSECOMM_RETURN_IF_ERROR(reducer->Allocate());
  return reducer;
}

}  // namespace fusecomm
