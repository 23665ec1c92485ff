// Everything that a communicator's ranks on this host share.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "comm/shm/arena.h"
#include "comm/shm/collectives.h"
#include "comm/shm/group.h"
#include "comm/shm/neighbours.h"
#include "comm/shm/pipes.h"
#include "comm/shm/segment.h"

namespace fusecomm::shm {

struct Host {
  Host(Segment opened, std::vector<int> ranks, std::vector<std::shared_ptr<const Contact>> contacts,
       LinkListener& listener, Health& health)
      : segment(std::move(opened)),
        arena(segment),
        neighbours(segment, std::move(ranks), std::move(contacts), health),
        group(segment, neighbours, health),
        collectives(group, arena, health),
        pipes(segment, neighbours, listener, health) {}

  // Afterwards, what a peer sent before it departed has been delivered.
  void Patrol(uint64_t started, const Call* running, uint64_t sequence) {
    neighbours.Patrol(started, running, sequence);
    for (size_t frame = 0; frame < kPipeFrames && pipes.Progress(); ++frame) {
    }
  }

  Segment segment;
  Arena arena;
  Neighbours neighbours;
  Group group;
  Collectives collectives;
  Pipes pipes;
};

}  // namespace fusecomm::shm
