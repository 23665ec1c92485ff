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

int ErrorOfConnecting(const Descriptor& connection, const SocketAddress& address, Time deadline) {
  int error = connect(connection.get(), Raw(address), address.length) == 0 ? 0 : errno;
  if (error != EINPROGRESS) return error;
  if (!WaitUntilReady(connection.get(), POLLOUT, deadline)) return ETIMEDOUT;
  socklen_t length = sizeof(error);
  getsockopt(connection.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  return error;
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

absl::StatusOr<std::vector<SocketAddress>> ResolveAddress(const std::string& host, int port) {
  const addrinfo hints{.ai_flags = AI_PASSIVE | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.empty() ? nullptr : host.c_str(), std::to_string(port).c_str(),
                                &hints, &found);
  if (error != 0) return Invalid("cannot resolve the host '", host, "': ", gai_strerror(error));
  std::vector<SocketAddress> addresses;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    SocketAddress& address = addresses.emplace_back();
    std::memcpy(&address.storage, entry->ai_addr, entry->ai_addrlen);
    address.length = entry->ai_addrlen;
    address.text = absl::StrCat(host.empty() ? "*" : host, ":", port);
  }
  freeaddrinfo(found);
  std::ranges::stable_partition(
      addresses, [](const SocketAddress& address) { return address.storage.ss_family == AF_INET; });
  return addresses;
}

absl::StatusOr<Descriptor> Listen(const SocketAddress& address, bool shares_port) {
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor listener, OpenSocket(address.storage.ss_family));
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

bool Refuses(const SocketAddress& address, Time deadline) {
  const absl::StatusOr<Descriptor> probe = OpenSocket(address.storage.ss_family);
  return probe.ok() && ErrorOfConnecting(*probe, address, deadline) == ECONNREFUSED;
}

std::optional<SocketAddress> PublicAddressOf(int listener) {
  SocketAddress address{.length = sizeof(sockaddr_storage)};
  if (getsockname(listener, reinterpret_cast<sockaddr*>(&address.storage), &address.length) != 0)
    return std::nullopt;
  const in_addr_t v4 =
      ntohl(reinterpret_cast<const sockaddr_in*>(&address.storage)->sin_addr.s_addr);
  const in6_addr& v6 = reinterpret_cast<const sockaddr_in6*>(&address.storage)->sin6_addr;
  const bool is_public = address.storage.ss_family == AF_INET
                             ? v4 != INADDR_ANY && v4 >> IN_CLASSA_NSHIFT != IN_LOOPBACKNET
                             : address.storage.ss_family == AF_INET6 &&
                                   !IN6_IS_ADDR_LOOPBACK(&v6) && !IN6_IS_ADDR_UNSPECIFIED(&v6);
  return is_public ? std::optional(address) : std::nullopt;
}

absl::StatusOr<Descriptor> Connect(const SocketAddress& address, Time deadline) {
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor connection, OpenSocket(address.storage.ss_family));
  int error = ErrorOfConnecting(connection, address, deadline);
  if (error == 0 && !IsAcceptablePeer(connection)) error = ECONNREFUSED;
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
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<SocketAddress> any_port,
                            ResolveAddress("127.0.0.1", 0));
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor holder, OpenSocket(AF_INET));
  if (bind(holder.get(), Raw(any_port[0]), any_port[0].length) != 0) {
    return ErrnoError("reserve a loopback port");
  }
  const SocketAddress bound = NameOf(holder, getsockname);
  const int port = ntohs(reinterpret_cast<const sockaddr_in*>(&bound.storage)->sin_port);
  return ReservedPort{.holder = std::move(holder), .port = port};
}

}  // namespace fusecomm
