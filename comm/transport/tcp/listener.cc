#include "comm/transport/tcp/listener.h"

#include <sys/eventfd.h>

#include <new>

#include "comm/os/socket.h"
#include "comm/os/thread.h"

namespace fusecomm::tcp {

absl::StatusOr<Descriptor> ListenWithin(PortRange range, bool on_loopback) {
  absl::StatusOr<Descriptor> socket;
  for (int port = range.first; port <= range.last && !socket.ok(); ++port)
    socket = Listen(on_loopback ? LoopbackAddress(port) : WildcardAddress(port));
  if (socket.ok() || range.first == 0) return socket;
  return WithContext(absl::StrCat("FUSECOMM_PORT_RANGE is ", range.first, "-", range.last,
                                  ", and each rank of a host needs a port of its own"),
                     socket.status());
}

void Inbox::Put(const Hello& hello, FramedSocket socket) {
  if (hello.rank >= ranks_) return;
  const MutexLock lock(mutex_);
  if (hello.last_vote) {
    deaths_[static_cast<int>(hello.rank)] = *hello.last_vote;
    socket.TrySend(kAccepted).IgnoreError();
    return;
  }
  connections_[static_cast<int>(hello.rank)] = std::move(socket);
  has_connections_ = true;
}

std::map<int, FramedSocket> Inbox::TakeConnections() {
  const MutexLock lock(mutex_);
  has_connections_ = false;
  return std::exchange(connections_, {});
}

std::map<int, uint64_t> Inbox::deaths() const {
  const MutexLock lock(mutex_);
  return deaths_;
}

Listener::~Listener() {
  if (!thread_.joinable()) return;
  {
    const MutexLock lock(mutex_);
    is_stopping_ = true;
  }
  eventfd_write(doorbell_.get(), 1);
  thread_.join();
}

absl::StatusOr<int> Listener::Port(bool loopback_is_enough, PortRange range) {
  const MutexLock lock(mutex_);
  if (port_ != 0 && (is_public_ || loopback_is_enough)) return port_;
  if (!thread_.joinable()) {
    doorbell_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!doorbell_.valid()) return ErrnoError("create an event descriptor");
    try {
      thread_ = StartThread("fusecomm-listen", [this] { Serve(); });
    } catch (const std::system_error&) {
      return Exhausted("cannot start a thread (raise ulimit -u or ulimit -v)");
    }
  }
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor socket, ListenWithin(range, loopback_is_enough));
  port_ = PortOf(socket);
  is_public_ = !loopback_is_enough;
  const auto lookup = [this](std::string_view name) -> std::optional<Key> {
    const std::shared_ptr<Inbox> inbox = Find(name);
    return inbox != nullptr ? std::optional(inbox->key()) : std::nullopt;
  };
  new_acceptors_.emplace_back(std::move(socket), lookup, "", /*expected=*/kMaxStrangers);
  eventfd_write(doorbell_.get(), 1);
  return port_;
}

std::shared_ptr<Inbox> Listener::Open(const Endpoint& endpoint, int ranks) {
  auto inbox = std::make_shared<Inbox>(endpoint.key, ranks);
  const MutexLock lock(mutex_);
  std::erase_if(inboxes_, [](const auto& entry) { return entry.second.expired(); });
  inboxes_[endpoint.name] = inbox;
  return inbox;
}

std::shared_ptr<Inbox> Listener::Find(std::string_view name) {
  const MutexLock lock(mutex_);
  const auto found = inboxes_.find(name);
  return found != inboxes_.end() ? found->second.lock() : nullptr;
}

void Listener::Serve() {
  constexpr std::chrono::milliseconds kTimeBetweenLooks(500);
  std::list<Acceptor> acceptors;
  std::vector<pollfd> watched;
  for (eventfd_t rings = 0;; eventfd_read(doorbell_.get(), &rings)) {
    {
      const MutexLock lock(mutex_);
      if (is_stopping_) return;
      acceptors.splice(acceptors.end(), new_acceptors_);
    }
    try {
      watched.assign(1, {.fd = doorbell_.get(), .events = POLLIN});
      for (Acceptor& acceptor : acceptors) {
        for (auto& [socket, frame] : acceptor.Advance()) {
          const std::shared_ptr<Inbox> inbox = Find(socket.stream().key_name());
          const std::optional<Hello> hello = Hello::Decode(frame);
          if (inbox == nullptr || !hello) continue;
          inbox->Put(*hello, std::move(socket));
          on_arrival_();
        }
        acceptor.AddAwaited(watched);
      }
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): who was dropped comes again.
    }
    PollUntil(watched, Now() + kTimeBetweenLooks);
  }
}

}  // namespace fusecomm::tcp
