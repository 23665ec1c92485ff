// What tells a dead peer from one that cannot be reached, which UCX reports alike.
#pragma once

#include <span>
#include <string>

#include "comm/os/descriptor.h"

namespace fusecomm::ucx {

struct Whereabouts {
  std::string encoded;
  Descriptor liveness_socket;  // While it is open, peers on this machine know the worker is alive.
};

// Of a worker of this process, which has the sockets `listeners`.
absl::StatusOr<Whereabouts> OwnWhereabouts(std::span<const int> listeners);

// For a peer that UCX has lost. On this machine, it is dead if its liveness socket has closed; on
// another, if that refuses connections on all of its worker's ports. Takes up to 50 ms.
bool IsProvenDead(std::string_view whereabouts);

// For a peer that UCX could not connect to: whether it listens across a network, and is not dead.
bool MayComeWithinReach(std::string_view whereabouts);

}  // namespace fusecomm::ucx
