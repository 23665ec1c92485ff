// Everything that a communicator's ranks on this host share.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "comm/backend/shm/arena.h"
#include "comm/backend/shm/collectives.h"
#include "comm/backend/shm/group.h"
#include "comm/backend/shm/local_peers.h"
#include "comm/backend/shm/pipes.h"
#include "comm/backend/shm/segment.h"

namespace fusecomm::shm {

struct Host {
  Host(Segment opened, std::vector<int> ranks,
       std::vector<std::shared_ptr<const ProcessHandles>> processes, LinkListener& listener,
       Health& its_health)
      : health(its_health),
        segment(std::move(opened)),
        arena(segment),
        local_peers(segment, std::move(ranks), std::move(processes), health),
        group(segment, local_peers, health),
        collectives(group, arena, health),
        pipes(segment, arena, local_peers, listener, health) {}

  Health& health;
  Segment segment;
  Arena arena;
  LocalPeers local_peers;
  Group group;
  Collectives collectives;
  Pipes pipes;
};

}  // namespace fusecomm::shm
