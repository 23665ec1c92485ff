// An out-of-band channel for ranks on several hosts. It has TCP connections of its own, made only
// when it is used, since a failure takes the communicator's with it.
#pragma once

#include <memory>

#include "comm/backend/hierarchical/backend.h"
#include "comm/membership/out_of_band.h"
#include "comm/membership/witness_link.h"
#include "comm/transport/tcp/transport.h"

namespace fusecomm::hierarchical {

// `siblings` are the ranks of this host, which see each other's ends. They, `enlisted` and `old`
// must outlive the result.
std::unique_ptr<OutOfBandChannel> MakeOutOfBandChannel(std::unique_ptr<tcp::TcpTransport> transport,
                                                       shm::LocalPeers& siblings,
                                                       Enlisted& enlisted,
                                                       HierarchicalBackend& old);

}  // namespace fusecomm::hierarchical
