// Two TLS streams that are joined to each other.
#pragma once

#include "comm/os/socket.h"
#include "comm/security/tls_stream.h"
#include "tests/support/ranks.h"

namespace fusecomm::test {

inline std::array<Descriptor, 2> SocketPair() {
  std::array<int, 2> ends{};
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

struct Streams {
  Streams(const Key& of_client, const Key& of_server, const std::string& name = "ours") {
    auto [near, far] = SocketPair();
    client = TlsStream::Client(PrivateSocket(std::move(near)), name, of_client).value();
    server = TlsStream::Server(PrivateSocket(std::move(far)), [of_server](std::string_view asked) {
               return asked == "ours" ? std::optional(of_server) : std::nullopt;
             }).value();
    for (int turn = 0; turn < 3; ++turn) {
      if (client_result.ok()) client_result = client->Handshake();
      if (server_result.ok()) server_result = server->Handshake();
    }
  }

  std::unique_ptr<TlsStream> client;
  std::unique_ptr<TlsStream> server;
  absl::StatusOr<bool> client_result = false;
  absl::StatusOr<bool> server_result = false;
};

}  // namespace fusecomm::test
