// Non-blocking stream sockets, over TCP or inside one host.
#pragma once

#include <sys/socket.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "comm/os/clock.h"
#include "comm/os/descriptor.h"
#include "comm/os/status.h"

namespace fusecomm {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = 0;
  std::string text;  // For messages.
};

// An address in the abstract namespace: it has no file, and is private to a network namespace.
SocketAddress LocalAddress(std::string_view name);

SocketAddress LoopbackAddress(int port);
// Every interface, over IPv4 and IPv6.
SocketAddress WildcardAddress(int port);

// "node1:29500" or "[::1]:29500".
std::string JoinHostPort(std::string_view host, int port);

// IPv4 addresses come first.
absl::StatusOr<std::vector<SocketAddress>> ResolveAddress(const std::string& host, int port);

// With `shares_port`, this user's other processes may listen there too, and each connection goes to
// one.
absl::StatusOr<Descriptor> Listen(const SocketAddress& address, bool shares_port = false);

// The next waiting connection, or an invalid descriptor if none waits. Local connections from
// other users are dropped.
absl::StatusOr<Descriptor> Accept(const Descriptor& listener);

// Fails with PeerLost if nobody listens at `address`, or if another user does at a local one.
absl::StatusOr<Descriptor> Connect(const SocketAddress& address, Time deadline);

// Connect() in two steps that need not wait. `error` and the second one's result are 0 once it is
// connected, EINPROGRESS until that is known, and otherwise the errno.
absl::StatusOr<Descriptor> StartConnecting(const SocketAddress& address, int& error);
int ErrorOfConnecting(const Descriptor& connection, Time deadline = Time());

SocketAddress OwnAddressOf(const Descriptor& socket);
int PortOf(const Descriptor& socket);

// These three fail with PeerLost if the other side has closed, and with TimedOut at `deadline`.
absl::Status SendAll(const Descriptor& socket, std::string_view bytes, Time deadline);
absl::Status SendDescriptors(const Descriptor& socket, int label, std::span<const int> fds,
                             Time deadline);
struct ReceivedDescriptors {
  int label = 0;
  std::vector<Descriptor> descriptors;
};
absl::StatusOr<ReceivedDescriptors> ReceiveDescriptors(const Descriptor& socket, size_t count,
                                                       Time deadline);

// What the holder of `token` occupies, to show that it is alive.
SocketAddress LivenessAddress(uint64_t token);
// Holds a local address until the descriptor closes, as it does when the process dies.
absl::StatusOr<Descriptor> Occupy(const SocketAddress& address);
// Whether it is certain that nobody occupies it.
bool IsVacant(const SocketAddress& address);

// Keeps a free loopback port from other programs, while Listen() can still take it.
struct ReservedPort {
  Descriptor holder;
  int port = 0;
};
absl::StatusOr<ReservedPort> ReserveLoopbackPort();

}  // namespace fusecomm
