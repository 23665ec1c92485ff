// All-reduce among local ranks, in one of three ways.
#pragma once

#include <vector>

#include "comm/backend/shm/arena.h"
#include "comm/backend/shm/group.h"
#include "comm/memory/host/reduce.h"

namespace fusecomm::shm {

class AllReduce {
 public:
  AllReduce(Group& group, const Arena& arena)
      : group_(group), arena_(arena), sources_(group.size()), targets_(group.size()) {}

  Task Run(const Call& call, uint64_t sequence);

  // Reduces the payloads of the last barrier, with `own` for this rank's, into `out`.
  void ReducePayloads(const kernels::Reduction& reduction, const std::byte* own, std::byte* out,
                      size_t count);

 private:
  Task OneShot(const Call& call, uint64_t sequence);
  Task TwoShot(const Call& call, uint64_t sequence);
  Task InBucketMemory(const Call& call, std::byte* in_parts, std::byte* out_parts);
  Task ThroughStages(const Call& call);

  Group& group_;
  const Arena& arena_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;
};

}  // namespace fusecomm::shm
