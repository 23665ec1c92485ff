// Every collective among local ranks.
#pragma once

#include <vector>

#include "comm/backend/shm/all_reduce.h"
#include "comm/backend/shm/exchange.h"
#include "comm/backend/shm/one_shot.h"
#include "comm/core/layout.h"

namespace fusecomm::shm {

class Collectives {
 public:
  Collectives(Group& group, Arena& arena, Health& health)
      : group_(group),
        arena_(arena),
        health_(health),
        one_shot_(group),
        all_reduce_(group, arena),
        exchange_(group),
        pieces_(group.size()) {}

  Task Run(const Call& call, uint64_t sequence);
  // The rest of a call that one_shot() has begun.
  Task FinishOneShot(const Call& call);

  // The parts from which collectives across hosts are built.
  OneShot& one_shot() { return one_shot_; }
  Exchange& exchange() { return exchange_; }

 private:
  Traffic TrafficOf(const Call& call);

  Task AfterBarrier(const Call& call, uint64_t sequence, Traffic traffic);
  Task UnevenAllToAll(const Call& call, uint64_t sequence);
  Task FailOnCounts(const Call& call, uint64_t sequence);

  Group& group_;
  Arena& arena_;
  Health& health_;
  OneShot one_shot_;
  AllReduce all_reduce_;
  Exchange exchange_;
  Layout layout_;
  std::vector<const std::byte*> pieces_;
};

}  // namespace fusecomm::shm
