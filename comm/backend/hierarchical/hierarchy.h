// What the algorithms across hosts work with.
#pragma once

#include "comm/backend/hierarchical/share_tree.h"
#include "comm/backend/shm/host.h"
#include "comm/core/health.h"
#include "comm/core/topology.h"
#include "comm/memory/host/reduce.h"
#include "comm/transport/transport.h"

namespace fusecomm::hierarchical {

// One reduction, split into its step inside hosts and its step across them.
struct Levels {
  kernels::Reduction inside;
  kernels::Reduction across;
};

struct Hierarchy {
  int rank;
  Topology topology;
  shm::Host& local;
  Transport& transport;
  Health& health;
  ShareTree share_tree{topology.host_count(), topology.HostOf(rank)};

  int size() const { return topology.size(); }
  int host() const { return topology.HostOf(rank); }
  int local_rank() const { return topology.LocalRankOf(rank); }
  int local_size() const { return local.group.size(); }
  bool IsLocal(int peer) const { return topology.HostOf(peer) == host(); }

  // Scaling comes last, except that 16-bit floats need it before they are first rounded.
  Levels LevelsOf(const Call& call) const {
    const auto whole = kernels::Reduction::Of(call.dtype, call.op, call.scale, size());
    const auto inside = whole.WatchedBy(call.watcher, topology.RanksOn(host()).data());
    const auto across =
        whole.WatchedBy(call.watcher, topology.flat() ? topology.leaders().data() : nullptr);
    if (IsHalf(call.dtype) && !topology.flat()) return {inside, across.Unscaled()};
    return {inside.Unscaled(), across};
  }
};

}  // namespace fusecomm::hierarchical
