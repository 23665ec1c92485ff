// The one port on which a process listens for all its communicators. A thread of its own answers
// there, so that strangers take no time from the collectives, and a busy rank can be reached.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <thread>

#include "comm/os/mutex.h"
#include "comm/security/acceptor.h"
#include "comm/transport/tcp/endpoint.h"

namespace fusecomm::tcp {

// What has arrived for one endpoint: at most a connection and a death of each rank.
class Inbox {
 public:
  Inbox(Key key, int ranks) : key_(std::move(key)), ranks_(ranks) {}

  const Key& key() const { return key_; }
  void Put(const Hello& hello, FramedSocket socket);

  bool has_connections() const { return has_connections_; }
  std::map<int, FramedSocket> TakeConnections();
  // The last vote of each rank whose end a witness has reported.
  std::map<int, uint64_t> deaths() const;

 private:
  const Key key_;
  const uint64_t ranks_;
  mutable Mutex mutex_;
  std::map<int, FramedSocket> connections_ ABSL_GUARDED_BY(mutex_);
  std::map<int, uint64_t> deaths_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> has_connections_ = false;
};

// Both ends are included. Zeros leave the choice to the kernel.
struct PortRange {
  int first = 0;
  int last = 0;
};

absl::StatusOr<Descriptor> ListenWithin(PortRange range, bool on_loopback);

class Listener {
 public:
  // The thread calls `on_arrival` whenever it has put something into an inbox.
  explicit Listener(std::function<void()> on_arrival) : on_arrival_(std::move(on_arrival)) {}
  ~Listener();

  // Starts to listen, unless it does. It stays on loopback for as long as that is enough.
  absl::StatusOr<int> Port(bool loopback_is_enough, PortRange range);

  // Connections to `endpoint` are refused once the result is gone.
  std::shared_ptr<Inbox> Open(const Endpoint& endpoint, int ranks);

 private:
  std::shared_ptr<Inbox> Find(std::string_view name);
  void Serve();

  const std::function<void()> on_arrival_;
  Descriptor doorbell_;
  std::thread thread_;

  Mutex mutex_;
  std::map<std::string, std::weak_ptr<Inbox>, std::less<>> inboxes_ ABSL_GUARDED_BY(mutex_);
  std::list<Acceptor> new_acceptors_ ABSL_GUARDED_BY(mutex_);  // Until the thread takes them.
  int port_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_public_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace fusecomm::tcp
