// What carries out a communicator's operations on one kind of memory.
#pragma once

#include <poll.h>

#include <vector>

#include "comm/backend/allocator.h"
#include "comm/backend/control_channel.h"
#include "comm/backend/operation.h"
#include "comm/backend/stream_launcher.h"
#include "comm/core/health.h"

namespace fusecomm {

// A short cut past Backend::Run(), for a blocking collective with nothing before it.
class SmallCollectives {
 public:
  // False, with no effect, if it is not small.
  virtual bool BeginSmall(const Operation& operation) = 0;
  // Waits a moment for the peers, and returns what is then left to do.
  virtual Task FinishSmall(const Operation& operation, int polls) = 0;

 protected:
  ~SmallCollectives() = default;
};

// Apart from name(), its methods need the engine's lock. Failures go to the communicator's Health.
class Backend {
 public:
  // Its other jobs. Those that it does not have are null.
  struct Parts {
    Allocator* allocator;  // Never null.
    // With one, ranks compare their calls, and messages have tags and travel beside the
    // collectives. Otherwise messages take their turn among them.
    ControlChannel* channel;
    SmallCollectives* small;
    OtherHosts* other_hosts;
    StreamLauncher* launcher;
  };

  virtual ~Backend() = default;

  const Parts& parts() const { return parts_; }
  bool on_stream() const { return parts_.launcher != nullptr; }
  virtual const char* name() const = 0;

  // Ends with the operation, whose turn has come.
  virtual Task Run(const Operation& operation) = 0;
  // Whether the running operation lacks something from `peer` just now, as far as is known.
  virtual bool Awaits(int peer) const = 0;
  // How long it may go on after `peer` has departed: for ever if it no longer needs that rank.
  virtual Duration LagBehind(int peer, Departure departure, const Operation& running) const = 0;
  // Tells the peers why this rank leaves (OK: it is done), and lets go of all callers' buffers.
  // Until the task is done, progress and sleeping go on; afterwards they do nothing.
  virtual Task Leave(absl::Status reason, const OperationList& pending) = 0;
  // Adds the descriptors that signal news, and returns until when it may sleep at the most.
  virtual Time PrepareToSleep(std::vector<pollfd>& descriptors) = 0;

 protected:
  Parts parts_{};
};

// What a back end has yet to finish.
struct Pending {
  Backend* backend = nullptr;
  OperationList in_order;
  OperationList on_links;
};

}  // namespace fusecomm
