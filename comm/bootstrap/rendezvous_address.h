// Where the rendezvous takes place.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "comm/bootstrap/launcher.h"
#include "comm/os/socket.h"

namespace fusecomm {

struct HostPort {
  std::string host;
  int port = 0;
};

// "node1:29500", "10.0.0.1:29500" or "[::1]:29500".
absl::StatusOr<HostPort> ParseHostPort(std::string_view text);

struct RendezvousAddress {
  SocketAddress listen;                // For rank 0.
  std::vector<SocketAddress> connect;  // For the others, to try in turn.
};

// Loopback if all ranks are local. If they also have no address, as under mpirun, a local socket
// named after the job, which needs no free port.
absl::StatusOr<RendezvousAddress> RendezvousAddressOf(const RankInfo& rank_info);

}  // namespace fusecomm
