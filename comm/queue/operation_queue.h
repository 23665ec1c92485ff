// The pending operations of one back end: it runs the collectives in order, and the messages beside
// them if there are links. Needs the engine's lock.
#pragma once

#include <atomic>

#include "comm/monitor/monitor.h"
#include "comm/queue/tag_matcher.h"

namespace fusecomm {

class OperationQueue {
 public:
  // What the queues of a communicator have in common.
  struct Shared {
    Engine& engine;
    Monitor& monitor;
    Health health;
    // These two may be read without the lock.
    std::atomic<size_t> pending = 0;
    std::atomic<size_t> pending_on_streams = 0;
  };

  OperationQueue(int rank, Shared& shared) : shared_(shared), matcher_(rank, shared.health) {}

  // For building the back end.
  LinkListener& listener() { return matcher_; }
  TagMatcher& matcher() { return matcher_; }
  void Connect(Backend& backend);

  Backend& backend() const { return *pending_.backend; }
  ControlChannel* channel() const { return backend().parts().channel; }
  const Pending& pending() const { return pending_; }
  // Null until the first in order has begun.
  const Operation* running() const {
    return front_is_running_ ? pending_.in_order.front() : nullptr;
  }

  void Admit(Operation& operation);
  // Instead, for a collective that finds all queues empty. False, with no effect, unless it is
  // small.
  bool RunSmall(Operation& operation, int polls);
  // Returns whether there was any work. With `hold`, the first in order does not begin.
  bool Progress(bool hold);
  bool StepInOrder();
  // Ends a batch of recvs, unless one has met its message.
  bool Cancel(Operation& batch);
  // Ends all operations. The back end must have let go of their buffers.
  void Clear(const absl::Status& failure);

  // Whether a pending operation has a buffer that starts in `memory`.
  bool Uses(std::span<const std::byte> memory) const;

 private:
  Task RunAfterPrerequisite(const Operation& operation);
  void Finish(OperationList& list, Operation& operation, const absl::Status& status);

  Shared& shared_;
  TagMatcher matcher_;
  Pending pending_;
  bool front_is_running_ = false;
  Task running_;
};

}  // namespace fusecomm
