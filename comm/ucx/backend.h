// The back end for ranks on several hosts: shared memory inside a host, UCX between them.
#pragma once

#include <memory>

#include "comm/core/backend.h"
#include "comm/core/topology.h"
#include "comm/shm/host.h"
#include "comm/ucx/worker.h"

namespace fusecomm::ucx {

// `local`, `listener` and `health` must outlive the result.
std::unique_ptr<Backend> MakeBackend(int rank, Topology topology, shm::Host& local,
                                     std::unique_ptr<Worker> worker, LinkListener& listener,
                                     Health& health);

}  // namespace fusecomm::ucx
