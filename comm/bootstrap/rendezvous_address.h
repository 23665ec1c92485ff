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

class RendezvousAddress {
 public:
  // Loopback if all ranks are local. If they also have no address, as under mpirun, a local socket
  // named after the job, which needs no free port.
  static absl::StatusOr<RendezvousAddress> Of(const RankInfo& rank_info);
  // A local socket in its place, for ranks that have no key; `why` goes into messages.
  RendezvousAddress ForThisHostOnly(std::string_view why) const;

  const std::string& text() const { return text_; }
  // Only this user's processes can reach a local socket.
  bool is_local_socket() const { return !local_name_.empty(); }
  bool IsOnThisHost() const;

  // For rank 0.
  absl::StatusOr<Descriptor> Listen() const;
  // For the others, to try in turn. A name may come to resolve later.
  absl::StatusOr<std::vector<SocketAddress>> Resolve() const;

 private:
  static RendezvousAddress OfLocalSocket(std::string_view job);

  HostPort where_;
  std::string local_name_;
  std::string text_;
};

}  // namespace fusecomm
