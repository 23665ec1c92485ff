// Makes a connection to an endpoint, without ever waiting.
//
// It tries the peer's addresses in order, each when those before it have failed or been slow, and
// again and again, since a link may come back. It gives up only if the most promising address
// refuses, and no other works.
#pragma once

#include <string>
#include <vector>

#include "comm/os/socket.h"
#include "comm/security/framed_socket.h"
#include "comm/transport/tcp/endpoint.h"

namespace fusecomm::tcp {

class Dialer {
 public:
  Dialer(const std::vector<std::string>& hosts, int port, Endpoint endpoint, const Hello& hello);

  // The stream, once the peer has accepted it; null until then. PeerLost if it is refused.
  absl::StatusOr<std::unique_ptr<TlsStream>> Advance();
  // Adds the descriptors that signal news, and returns when to advance at the latest.
  Time AddAwaited(std::vector<pollfd>& descriptors) const;

  // Whether the peer has proved the key, and may have accepted the connection.
  bool has_sent_hello() const { return chosen_.valid(); }
  // What has become of each address, or nothing if one has answered.
  std::string DescribeAttempts() const;

 private:
  struct Attempt {
    SocketAddress address;
    PrivateSocket connecting;
    std::unique_ptr<TlsStream> handshaking;
    Time restart_at;  // While it is neither of those, or the first for too long.
    std::string failure;
    bool was_refused = false;
  };

  absl::Status Advance(Attempt& attempt);
  void Fail(Attempt& attempt, std::string reason, bool was_refused);
  absl::StatusOr<std::unique_ptr<TlsStream>> HearReply();

  Endpoint endpoint_;
  std::string hello_;
  std::vector<Attempt> attempts_;
  FramedSocket chosen_;
  std::optional<Time> refused_since_;
};

}  // namespace fusecomm::tcp
