// What carries out a communicator's operations on one kind of memory.
#pragma once

#include <poll.h>

#include <map>
#include <memory>
#include <vector>

#include "comm/backend/control_collectives.h"
#include "comm/backend/link.h"
#include "comm/backend/operation.h"
#include "comm/core/health.h"

namespace fusecomm {

// This rank's part of some bucket memory. Destroying it frees it, which may take a while.
struct Allocation {
  virtual ~Allocation() = default;
  std::span<std::byte> memory;
};
using Allocations = std::map<const void*, std::unique_ptr<Allocation>>;

// Between hosts, for `fusecomm status`.
struct StatusMessage {
  int peer;
  std::string answer;  // Empty in a question.
};

class Backend {
 public:
  struct Traits {
    // Messages have tags, travel beside the collectives, and show when their sender has gone.
    // Otherwise they take their turn among the collectives.
    bool has_links;
    bool compares_calls;
    bool on_stream;  // Operations are enqueued by the thread that starts them.
  };

  explicit Backend(Traits its_traits) : traits(its_traits) {}
  virtual ~Backend() = default;

  const Traits traits;

  // ---- On the caller's thread, without the engine's lock. ----

  virtual const char* name() const = 0;
  // Collective the first time. A negative `ordinal` is that of the settings.
  virtual absl::Status Open(int /*ordinal*/) { return absl::OkStatus(); }
  // Null until it is open.
  virtual Memory* memory() const = 0;
  // Collective, once it is open. Zeroed.
  virtual absl::StatusOr<std::unique_ptr<Allocation>> Allocate(ControlGroup& group,
                                                               size_t bytes) = 0;

  // Zeroed, and needs no other rank. It may outlast the back end.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> AllocateLocally(size_t /*bytes*/) {
    return Unsupported(name(), " allocates only collectively");
  }

  // Collective. Zeroed memory that a host's ranks share, and that its first rank owns.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> AllocateForHost(ControlGroup& /*group*/,
                                                                     size_t /*bytes*/) {
    return Unsupported(name(), " shares no memory");
  }

  // Before an operation joins the queue: refuses what it cannot do, with no effect, or else opens.
  virtual absl::Status Prepare(Operation& /*operation*/) { return absl::OkStatus(); }
  // After it has joined. A failure is the communicator's, and is Run()'s to report.
  virtual absl::Status Enqueue(const std::shared_ptr<Operation>& /*operation*/) {
    return absl::OkStatus();
  }

  // ---- Under the engine's lock. Failures go to the communicator's Health. ----

  virtual Allocations& allocations() = 0;
  // The peers that it has connected to over a network.
  virtual int connections() const { return 0; }
  // What it has sent to them.
  virtual uint64_t network_bytes() const { return 0; }

  // Ends with the operation, whose turn has come.
  virtual Task Run(const Operation& operation) = 0;
  // Instead of Run(), for a blocking collective with nothing before it. If BeginSmall() takes it,
  // FinishSmall() waits a moment for the peers, and returns what is then left to do.
  virtual bool BeginSmall(const Operation& /*operation*/) { return false; }
  virtual Task FinishSmall(const Operation& /*operation*/, int /*polls*/) { return {}; }
  virtual void Finished(uint64_t /*sequence*/) {}
  // A captured operation that a graph is running just now, if there is one.
  virtual Operation* RunningReplay() { return nullptr; }
  // Whether the running operation lacks something from `peer` just now, as far as is known.
  virtual bool Awaits(int /*peer*/) const { return false; }
  // How long it may go on after `peer` has departed: for ever if it no longer needs that rank.
  virtual Duration LagBehind(int peer, Departure departure, const Operation& running) const = 0;

  virtual Link* LinkTo(int /*peer*/) { return nullptr; }
  virtual void SendStatusMessage(const StatusMessage& /*message*/) {}
  virtual std::vector<StatusMessage> TakeStatusMessages() { return {}; }
  // Moves bytes; those of send/recv at least if `messages`. Returns whether any moved.
  virtual bool Progress(bool /*messages*/) { return false; }
  // Wakes sleeping peers if there is news for them, and takes up a failure that a peer has found.
  virtual void Settle() {}

  // The communicator has just failed. Leave() follows, perhaps much later.
  virtual void NoteFailure(const absl::Status& /*failure*/) {}
  // Tells the peers why this rank leaves (OK: it is done), and lets go of all callers' buffers.
  // Until the task is done, Progress() and sleeping go on; afterwards they do nothing.
  virtual Task Leave(absl::Status reason, const OperationList& pending) = 0;

  // Adds the descriptors that signal news, and returns until when it may sleep at the most.
  virtual Time PrepareToSleep(std::vector<pollfd>& descriptors) = 0;
  virtual void Awaken() {}
};

// What a back end has yet to finish.
struct Pending {
  Backend* backend = nullptr;
  OperationList in_order;
  OperationList on_links;
};

}  // namespace fusecomm
