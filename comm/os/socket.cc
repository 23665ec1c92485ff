#include "comm/os/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <thread>

namespace fusecomm {
namespace {

constexpr size_t kMaxDescriptorsAMessage = 4;

const sockaddr* Raw(const SocketAddress& address) {
  return reinterpret_cast<const sockaddr*>(&address.storage);
}

absl::StatusOr<Descriptor> OpenSocket(int family) {
  Descriptor opened(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!opened.valid()) return ErrnoError("open a socket");
  if (family != AF_UNIX) {
    const int on = 1;
    setsockopt(opened.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    setsockopt(opened.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  }
  return opened;
}

SocketAddress NameOf(const Descriptor& socket, decltype(getsockname) query) {
  SocketAddress address{.length = sizeof(sockaddr_storage)};
  query(socket.get(), reinterpret_cast<sockaddr*>(&address.storage), &address.length);
  return address;
}

bool IsAcceptablePeer(const Descriptor& socket) {
  const SocketAddress own = NameOf(socket, getsockname);
  if (own.storage.ss_family == AF_UNIX) {
    ucred peer{};
    socklen_t length = sizeof(peer);
    return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
           peer.uid == geteuid();
  }
  // Retrying a free loopback port can connect a socket to itself.
  const SocketAddress peer = NameOf(socket, getpeername);
  return std::memcmp(&own.storage, &peer.storage, own.length) != 0;
}

// After a failed send or receive: OK once it is worth trying again.
absl::Status AwaitRetry(const Descriptor& socket, short events, Time deadline) {
  if (errno == ETOOMANYREFS && Now() < deadline) {  // Until others take the descriptors in flight.
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return absl::OkStatus();
  }
  if (errno == EPIPE || errno == ECONNRESET) return PeerLost("the connection closed");
  if (errno != EAGAIN && errno != EINTR) return ErrnoError("use a socket");
  return WaitUntilReady(socket.get(), events, deadline) ? absl::OkStatus() : TimedOut("no answer");
}

struct DescriptorMessage {
  explicit DescriptorMessage(size_t count) {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_SPACE(count * sizeof(int));
  }
  int label = 0;
  iovec body{.iov_base = &label, .iov_len = sizeof(label)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxDescriptorsAMessage * sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

SocketAddress LocalAddress(std::string_view name) {
  SocketAddress address{.text = absl::StrCat("@", name)};
  auto* local = reinterpret_cast<sockaddr_un*>(&address.storage);
  local->sun_family = AF_UNIX;
  const size_t length = name.copy(local->sun_path + 1, sizeof(local->sun_path) - 1);
  address.length = offsetof(sockaddr_un, sun_path) + 1 + length;
  return address;
}

std::string JoinHostPort(std::string_view host, int port) {
  return host.find(':') == std::string_view::npos ? absl::StrCat(host, ":", port)
                                                  : absl::StrCat("[", host, "]:", port);
}

absl::StatusOr<std::vector<SocketAddress>> ResolveAddress(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (error != 0) return Invalid("cannot resolve the host '", host, "': ", gai_strerror(error));
  std::vector<SocketAddress> addresses;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    SocketAddress& address = addresses.emplace_back();
    std::memcpy(&address.storage, entry->ai_addr, entry->ai_addrlen);
    address.length = entry->ai_addrlen;
    address.text = JoinHostPort(host, port);
  }
  freeaddrinfo(found);
  std::ranges::stable_partition(
      addresses, [](const SocketAddress& address) { return address.storage.ss_family == AF_INET; });
  return addresses;
}

SocketAddress LoopbackAddress(int port) {
  SocketAddress address{.length = sizeof(sockaddr_in), .text = absl::StrCat("127.0.0.1:", port)};
  *reinterpret_cast<sockaddr_in*>(&address.storage) = {
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  return address;
}

SocketAddress WildcardAddress(int port) {
  const bool has_ipv6 = OpenSocket(AF_INET6).ok();
  SocketAddress address{
      .length = static_cast<socklen_t>(has_ipv6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in)),
      .text = absl::StrCat("*:", port)};
  // Both families keep these two in the same place.
  address.storage.ss_family = has_ipv6 ? AF_INET6 : AF_INET;
  reinterpret_cast<sockaddr_in*>(&address.storage)->sin_port = htons(port);
  return address;
}

SocketAddress OwnAddressOf(const Descriptor& socket) { return NameOf(socket, getsockname); }

int PortOf(const Descriptor& socket) {
  const SocketAddress bound = OwnAddressOf(socket);
  return ntohs(reinterpret_cast<const sockaddr_in*>(&bound.storage)->sin_port);
}

absl::StatusOr<Descriptor> Listen(const SocketAddress& address, bool shares_port) {
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor listener, OpenSocket(address.storage.ss_family));
  if (const int off = 0; address.storage.ss_family == AF_INET6)
    setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
  if (const int on = 1; shares_port)
    setsockopt(listener.get(), SOL_SOCKET, SO_REUSEPORT, &on, sizeof(on));
  if (bind(listener.get(), Raw(address), address.length) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    const int error = errno;
    return ErrnoError(absl::StrCat("listen on ", address.text), error);
  }
  return listener;
}

absl::StatusOr<Descriptor> Accept(const Descriptor& listener) {
  for (;;) {
    Descriptor accepted(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (accepted.valid()) {
      if (IsAcceptablePeer(accepted)) return accepted;
    } else if (errno == EAGAIN) {
      return Descriptor();
    } else if (errno != EINTR && errno != ECONNABORTED) {
      return ErrnoError("accept a connection");
    }
  }
}

absl::StatusOr<Descriptor> StartConnecting(const SocketAddress& address, int& error) {
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor connection, OpenSocket(address.storage.ss_family));
  error = connect(connection.get(), Raw(address), address.length) == 0 ? 0 : errno;
  if (error == 0 && !IsAcceptablePeer(connection)) error = ECONNREFUSED;
  return connection;
}

int ErrorOfConnecting(const Descriptor& connection, Time deadline) {
  if (!WaitUntilReady(connection.get(), POLLOUT, deadline)) return EINPROGRESS;
  int error = 0;
  socklen_t length = sizeof(error);
  getsockopt(connection.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  return error == 0 && !IsAcceptablePeer(connection) ? ECONNREFUSED : error;
}

absl::StatusOr<Descriptor> Connect(const SocketAddress& address, Time deadline) {
  int error = 0;
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor connection, StartConnecting(address, error));
  if (error == EINPROGRESS) error = ErrorOfConnecting(connection, deadline);
  if (error == EINPROGRESS) error = ETIMEDOUT;
  if (error != 0) {
    return PeerLost(ErrnoError(absl::StrCat("connect to ", address.text), error).message());
  }
  return connection;
}

absl::Status SendAll(const Descriptor& socket, std::string_view bytes, Time deadline) {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      bytes.remove_prefix(sent);
    } else {
      FUSECOMM_RETURN_IF_ERROR(AwaitRetry(socket, POLLOUT, deadline));
    }
  }
  return absl::OkStatus();
}

absl::Status SendDescriptors(const Descriptor& socket, int label, std::span<const int> fds,
                             Time deadline) {
  DescriptorMessage message(fds.size());
  message.label = label;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(fds.size_bytes());
  std::memcpy(CMSG_DATA(rights), fds.data(), fds.size_bytes());
  while (sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) < 0) {
    FUSECOMM_RETURN_IF_ERROR(AwaitRetry(socket, POLLOUT, deadline));
  }
  return absl::OkStatus();
}

absl::StatusOr<ReceivedDescriptors> ReceiveDescriptors(const Descriptor& socket, size_t count,
                                                       Time deadline) {
  DescriptorMessage message(count);
  ssize_t bytes = 0;
  while ((bytes = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC)) < 0) {
    FUSECOMM_RETURN_IF_ERROR(AwaitRetry(socket, POLLIN, deadline));
  }
  if (bytes == 0) return PeerLost("the connection closed");
  ReceivedDescriptors received{.label = message.label};
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&message.header)) {
    std::vector<int> fds((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(fds.data(), CMSG_DATA(rights), fds.size() * sizeof(int));
    for (const int fd : fds) received.descriptors.emplace_back(fd);
  }
  // The kernel drops the descriptors that do not fit under the limit.
  if (received.descriptors.size() != count) return ErrnoError("receive descriptors", EMFILE);
  return received;
}

SocketAddress LivenessAddress(uint64_t token) {
  return LocalAddress(absl::StrCat("fusecomm-alive-", absl::Hex(token)));
}

absl::StatusOr<Descriptor> Occupy(const SocketAddress& address) {
  Descriptor holder(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!holder.valid() || bind(holder.get(), Raw(address), address.length) != 0) {
    return ErrnoError("open a socket");
  }
  return holder;
}

// Connecting a datagram socket leaves nothing in the holder's queue.
bool IsVacant(const SocketAddress& address) {
  const Descriptor probe(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return probe.valid() && connect(probe.get(), Raw(address), address.length) != 0 &&
         errno == ECONNREFUSED;
}

absl::StatusOr<ReservedPort> ReserveLoopbackPort() {
  const SocketAddress any_port = LoopbackAddress(0);
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor holder, OpenSocket(AF_INET));
  if (bind(holder.get(), Raw(any_port), any_port.length) != 0) {
    return ErrnoError("reserve a loopback port");
  }
  const int port = PortOf(holder);
  return ReservedPort{.holder = std::move(holder), .port = port};
}

}  // namespace fusecomm
