// Finds out which ranks have gone or fallen silent, whichever back end waits for them.
#pragma once

#include "comm/core/health.h"

namespace fusecomm {

// A rank's answer to a ping.
struct PeerStatus {
  bool responsive = false;
  uint64_t started = 0;  // Collectives that it has started, as far as is known.
  uint64_t finished = 0;
};

// Needs the engine's lock.
class FailureDetector {
 public:
  virtual ~FailureDetector() = default;

  // Many times a second: looks for departures, and lets peers know that this rank is alive and has
  // started `started` collectives.
  virtual void CheckHealth(uint64_t started) = 0;
  // Fails if this rank is short of something, so that its own trouble may look like a peer's.
  virtual absl::Status CheckOwnResources() const { return absl::OkStatus(); }

  // Makes sure that DepartureOf(peer) will notice when it goes.
  virtual void Watch(int /*peer*/) {}
  // What a departed peer sent has arrived, though the back end may have yet to deliver it.
  virtual Departure DepartureOf(int peer) const = 0;
  // Such as "cannot be reached (why)", if a connection has failed and the peer may be alive.
  virtual std::string ConnectionFaultOf(int /*peer*/) const { return ""; }

  // The answers come in over the following health checks.
  virtual void PingAll() = 0;
  virtual PeerStatus StatusOf(int peer) const = 0;
};

}  // namespace fusecomm
