// A large all-reduce or reduce among local ranks.
#pragma once

#include <vector>

#include "comm/backend/shm/arena.h"
#include "comm/backend/shm/group.h"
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

  Group& group_;
  Arena& arena_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;
};

}  // namespace fusecomm::shm
