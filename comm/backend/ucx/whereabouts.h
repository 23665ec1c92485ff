// What tells a dead peer from one that cannot be reached, which UCX reports alike.
#pragma once

#include <span>
#include <string>

#include "comm/os/clock.h"

namespace fusecomm::ucx {

// Of this process, whose worker has the sockets `listeners`.
std::string OwnWhereabouts(std::span<const int> listeners);

// For a peer that UCX has lost. It is dead if no network lies between us, or if its host refuses
// connections on all of its worker's ports. Takes up to 50 ms.
bool IsProvenDead(std::string_view whereabouts);

// For a peer that UCX could not connect to: whether it listens on a network, and is not dead.
bool MayComeWithinReach(std::string_view whereabouts);

}  // namespace fusecomm::ucx
