// One communicator's pending operations on host memory: it runs the collectives in order and the
// messages beside them, watches their deadlines, and ends them all when the communicator fails.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "comm/core/backend.h"
#include "comm/engine.h"
#include "comm/mailbox.h"
#include "comm/operation.h"

namespace fusecomm {

// Unless noted, methods need the engine's lock.
class HostQueue final : public Engine::Client {
 public:
  HostQueue(Engine& engine, int rank, int size, Duration timeout)
      : engine_(engine), rank_(rank), size_(size), timeout_(timeout), mailbox_(rank, health_) {}

  // For building the back end, which Connect() then hands over.
  Health& health() { return health_; }
  LinkListener& listener() { return mailbox_; }
  void Connect(std::unique_ptr<Backend> backend);
  const Backend& backend() const { return *backend_; }

  void Admit(Request& request) override;
  bool Progress() override;
  void Patrol(Time now) override;
  Time PrepareToSleep(std::vector<pollfd>& descriptors) override;
  void Awaken() override;

  // Leaves the communicator, with nothing pending unless `health` has failed.
  void Close() { closing_ = true; }

  // These two need no lock.
  size_t pending() const { return pending_.load(std::memory_order_relaxed); }
  bool has_left() const { return state_.load(std::memory_order_acquire) == State::kLeft; }

  // Whether a pending operation has a buffer that starts in this range.
  bool Uses(const std::byte* begin, size_t bytes) const;

 private:
  enum class State : uint8_t { kOpen, kLeaving, kLeft };

  bool ProgressOpen();
  bool ProgressLeaving();
  bool StepCollective();
  Task RunWithExtras(const Operation& operation);
  void CheckDeadlines(Time now);
  Duration TimeoutOf(const Operation& operation) const;
  void Finish(OperationList& list, Operation& operation, const absl::Status& status);

  Engine& engine_;
  const int rank_;
  const int size_;
  const Duration timeout_;
  Health health_;
  Mailbox mailbox_;
  std::unique_ptr<Backend> backend_;

  std::atomic<State> state_ = State::kOpen;
  std::atomic<size_t> pending_ = 0;
  bool closing_ = false;
  OperationList collectives_;
  OperationList batches_;
  uint64_t started_ = 0;
  bool front_is_running_ = false;
  Task running_;
  Task leaving_;
  std::optional<Time> roll_call_started_;
};

}  // namespace fusecomm
