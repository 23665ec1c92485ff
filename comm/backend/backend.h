// What a communicator needs from the back end that carries its host memory.
#pragma once

#include <poll.h>

#include <cstdint>
#include <string_view>
#include <vector>

#include "comm/backend/link.h"
#include "comm/core/call.h"
#include "comm/core/health.h"
#include "comm/core/task.h"

namespace fusecomm {

// A rank's answer to a ping.
struct PeerStatus {
  bool responsive = false;
  uint64_t started = 0;  // Collectives that it has started, as far as is known.
  uint64_t finished = 0;
};

// Every method is called under the engine's lock. Failures go to the communicator's Health.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const char* name() const = 0;
  // The peers that it has connected to over a network.
  virtual int connections() const = 0;

  // Runs the communicator's `sequence`th collective, once the one before it is done.
  virtual Task Run(const Call& call, uint64_t sequence) = 0;
  virtual void Finished(uint64_t sequence) = 0;

  // Whether the running collective lacks something from `peer` just now.
  virtual bool Awaits(int peer) const = 0;

  virtual Link& LinkTo(int peer) = 0;
  // Makes sure that DepartureOf(peer) will notice when it goes.
  virtual void Watch(int peer) = 0;

  // Moves bytes; those of send/recv at least if `messages`. Returns whether any moved.
  virtual bool Progress(bool messages) = 0;
  // Wakes sleeping peers if there is news for them, and takes up a failure that a peer has found.
  virtual void Settle() = 0;

  // The slow checks, many times a second. Fails the running collective, if there is one, when a
  // rank that it needs has gone. This rank has started `started` collectives.
  virtual void CheckHealth(uint64_t started, const Call* running, uint64_t sequence) = 0;
  // Everything that a departed peer sent has been delivered.
  virtual Departure DepartureOf(int peer) const = 0;

  // Asks every rank for a sign of life; the answers come in over the following health checks.
  virtual void PingAll() = 0;
  virtual PeerStatus StatusOf(int peer) const = 0;

  // Tells the peers why this rank leaves (OK: it is done), and lets go of all callers' buffers.
  // Until the task is done, Progress() and sleeping go on; afterwards they do nothing.
  virtual Task Leave(absl::Status reason) = 0;

  // Adds the descriptors that signal news. Returns false if there is news already.
  virtual bool PrepareToSleep(std::vector<pollfd>& descriptors) = 0;
  virtual void Awaken() = 0;
};

}  // namespace fusecomm
