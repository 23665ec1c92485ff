// Brings a communicator's ranks together: finds who shares a host, and builds their back end.
#pragma once

#include <memory>

#include "comm/bootstrap/bootstrap.h"
#include "comm/core/topology.h"
#include "comm/host_queue.h"
#include "comm/runtime.h"
#include "comm/settings.h"
#include "comm/shm/host.h"

namespace fusecomm {

struct Assembly {
  Topology topology;
  std::unique_ptr<shm::Host> local;
  std::unique_ptr<Backend> backend;  // Uses `local`.
};

// Collective. If one rank fails, all do, with its number and reason.
absl::StatusOr<Assembly> Assemble(Runtime& runtime, Bootstrap& bootstrap, const Settings& settings,
                                  HostQueue& queue);

}  // namespace fusecomm
