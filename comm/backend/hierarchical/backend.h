// The back end for ranks on several hosts: shared memory inside a host, UCX between them.
#pragma once

#include <memory>

#include "comm/backend/backend.h"
#include "comm/backend/shm/host.h"
#include "comm/backend/ucx/worker.h"
#include "comm/core/topology.h"

namespace fusecomm::hierarchical {

// `local`, `listener` and `health` must outlive the result.
std::unique_ptr<Backend> MakeBackend(int rank, Topology topology, shm::Host& local,
                                     std::unique_ptr<ucx::Worker> worker, LinkListener& listener,
                                     Health& health);

}  // namespace fusecomm::hierarchical
