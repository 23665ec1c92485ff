// A large all-reduce or reduce among local ranks.
#pragma once

#include <vector>

#include "comm/backend/shm/arena.h"
#include "comm/backend/shm/group.h"
#include "comm/memory/host/output_writer.h"
#include "comm/memory/host/reduce.h"

namespace fusecomm::shm {

class AllReduce {
 public:
  AllReduce(Group& group, Arena& arena)
      : group_(group), arena_(arena), sources_(group.size()), targets_(group.size()) {}

  // Each rank owns a share of the elements, sums it, and hands the sum to all, or to the root.
  Task Run(const Call& call, uint64_t sequence);

 private:
  Task InBucketMemory(const Call& call, Arena::Location in, Arena::Location out);
  Task ThroughStages(const Call& call);
  std::span<std::byte* const> TargetsOf(const Call& call) const;
  void ReduceIntoPeers(const Call& call, const kernels::Reduction& reduction, Piece piece);

  struct Writers {
    kernels::OutputWriter summed;
    kernels::OutputWriter collected;
  };

  std::array<Writers, 2> writers_;  // Out of place, and in place.
  kernels::StoreChoice into_peers_{/*streaming_margin=*/0};
  Group& group_;
  Arena& arena_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;
};

}  // namespace fusecomm::shm
