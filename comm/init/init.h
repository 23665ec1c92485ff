// Brings a communicator's ranks together: finds who shares a host, and builds their back end.
#pragma once

#include <memory>

#include "comm/backend/out_of_band.h"
#include "comm/backend/shm/host.h"
#include "comm/bootstrap/bootstrap.h"
#include "comm/core/settings.h"
#include "comm/core/topology.h"
#include "comm/init/runtime.h"
#include "comm/queue/operation_queue.h"

namespace fusecomm {

struct Connection {
  Topology topology;
  std::unique_ptr<shm::Host> local;
  std::unique_ptr<Backend> backend;           // Uses `local`.
  std::unique_ptr<OutOfBandChannel> channel;  // Only across hosts, and not for groups.
};

// Collective. If one rank fails, all do, with its number and reason.
absl::StatusOr<Connection> Connect(Runtime& runtime, Bootstrap& bootstrap, const Settings& settings,
                                   OperationQueue& queue);

}  // namespace fusecomm
