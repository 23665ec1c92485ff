// How a connection to the rendezvous or to a running job opens. The listener sends a greeting in
// the clear, with the salt for the secret. Both then prove the secret in a TLS handshake, and the
// newcomer says who it is.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "comm/bootstrap/bootstrap.h"
#include "comm/os/socket.h"
#include "comm/security/acceptor.h"

namespace fusecomm {

// The first three fields are the same in every protocol version.
struct Hello {
  uint64_t version = kProtocolVersion;
  uint64_t rank = 0;
  uint64_t size = 0;
  uint64_t job_hash = 0;
  uint64_t milliseconds_left = 0;
  std::string job_ids;

  std::string Encode() const;
  static Hello Decode(std::string_view frame);
};

// Lets through those that know `secret`, of which `expected` may come at once.
absl::StatusOr<Acceptor> AcceptorFor(Descriptor listener, std::string_view secret, size_t expected);

// The newcomer's side, up to its hello. PeerLost if it is worth trying again.
absl::StatusOr<FramedSocket> ProveSecret(Descriptor connection, const SocketAddress& address,
                                         std::string_view secret, Deadline& deadline);

}  // namespace fusecomm
