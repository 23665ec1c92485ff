// Starts the collectives that reduce a bucket.
#pragma once

#include <memory>
#include <vector>

#include "fusion/gradient_store.h"
#include "fusion/quantisation.h"

namespace fusecomm {

// An average over all data-parallel ranks, or their sum; in either case times `scale`.
struct Weighting {
  bool average;
  double scale;
};

class Reducer {
 public:
  virtual ~Reducer() = default;

  struct Started {
    RequestPtr first_step;  // Null if there is only one.
    // Completes the buckets from `first_bucket` on. Null if they still wait for others to start.
    RequestPtr result;
    size_t first_bucket = 0;
    size_t buckets = 0;
  };
  // `watcher`, which may be null, hears of the first step.
  virtual absl::StatusOr<Started> Start(size_t bucket, Weighting weighting,
                                        NonFiniteWatcher* watcher) = 0;

  // Where this rank finds its shard of a tensor's reduced gradient.
  virtual Elements ResultOf(size_t tensor) const = 0;
};

// Gives a reduce-scatter or all-gather the bucket's shards as its parts.
void SetShardCounts(const Plan& plan, const Bucket& bucket, Call& call);

// One all-reduce a bucket. Every argument must outlive the result; `quantisation` may be null.
std::unique_ptr<Reducer> MakeReplicatedReducer(Communicator& comm, const SyncOptions& options,
                                               GradientStore& store,
                                               const Quantisation* quantisation);

// The same, of which this rank keeps its shard. Shards cut through blocks, so a reduce-scatter
// would make the bits depend on the bucket size. Collective.
absl::StatusOr<std::unique_ptr<Reducer>> MakeQuantisedShardsReducer(
    const std::shared_ptr<Communicator>& comm, const Plan& plan, const SyncOptions& options,
    GradientStore& store, const Quantisation& quantisation);

// A reduce-scatter among the shards, then an all-reduce among the replicas. Collective.
absl::StatusOr<std::unique_ptr<Reducer>> MakeShardedReducer(const Plan& plan,
                                                            const SyncOptions& options,
                                                            GradientStore& store);

}  // namespace fusecomm
