// A communicator as the engine sees it: numbers its operations, hands each to the queue for its
// kind of memory, and ends them all when the communicator fails or closes.
#pragma once

#include <array>
#include <memory>

#include "comm/queue/deferred_buffers.h"
#include "comm/queue/operation_queue.h"

namespace fusecomm {

// Unless noted, methods need the engine's lock.
class Dispatcher final : public Engine::Client {
 public:
  Dispatcher(Engine& engine, Monitor& monitor, int rank, int size);

  // Before it is attached, it needs a detector, and each queue a back end.
  void Connect(FailureDetector& detector) { detector_ = &detector; }
  OperationQueue& QueueFor(MemoryKind kind) const { return *queues_[static_cast<size_t>(kind)]; }
  const auto& queues() const { return queues_; }
  Monitor& monitor() const { return shared_.monitor; }
  Health& health() { return shared_.health; }

  // From now on, the failure of either is that of both. They must be detached before either goes.
  void ShareFailuresWith(Dispatcher& other) {
    partner_ = &other;
    other.partner_ = this;
  }

  void Admit(Request& request) override;
  void AdmitBlocking(Request& request, int polls) override;
  bool Progress() override;
  void CheckHealth(Time now) override;
  Time PrepareToSleep(std::vector<pollfd>& descriptors) override;
  void Awaken() override;
  void Interrupt() override;
  absl::StatusOr<bool> Cancel(Request& request) override;
  bool Uses(std::span<const std::byte> memory) const override;

  // Needs no lock.
  DeferredBuffers& deferred_buffers() { return deferred_buffers_; }

  // For a failure of this rank's own making, after which the process may exit at any moment.
  void FailAtOnce(const absl::Status& failure);

  // No more operations will start. Those that peers then cannot complete fail at once.
  void BeginClosing() { control().matcher().BeginClosing(control().pending(), size_, started_); }

  // Leaves the communicator, with nothing pending unless it has failed.
  void Close() { closing_ = true; }

  // These four need no lock.
  size_t pending_on_streams() const { return shared_.pending_on_streams; }
  size_t pending() const { return shared_.pending.load(std::memory_order_relaxed); }
  bool is_open() const { return state_.load(std::memory_order_acquire) == State::kOpen; }
  bool has_left() const { return state_.load(std::memory_order_acquire) == State::kLeft; }

 private:
  enum class State : uint8_t { kOpen, kLeaving, kLeft };

  // The host's, through which ranks also learn of failures.
  OperationQueue& control() const { return *queues_.front(); }
  ControlChannel& channel() const { return *control().channel(); }
  bool IsHeldBack(const OperationQueue& queue) const;
  bool MayStillFinish();
  bool ProgressLeaving();
  Task Leave();

  const int rank_;
  const int size_;
  const absl::Status out_of_memory_ =
      Exhausted("rank ", rank_, " is out of memory");  // While it can.
  OperationQueue::Shared shared_;
  std::array<std::unique_ptr<OperationQueue>, kMemoryKinds.size()> queues_;
  FailureDetector* detector_ = nullptr;
  Dispatcher* partner_ = nullptr;

  std::atomic<State> state_ = State::kOpen;
  bool closing_ = false;
  uint64_t started_ = 0;  // Collectives, in all queues.
  DeferredBuffers deferred_buffers_;
  Task leaving_;
  std::optional<Time> failed_at_;
  bool gives_grace_ = true;
};

}  // namespace fusecomm
