// One communicator's pending operations: it runs the host's collectives in order and the messages
// beside them, follows those on the device, watches all their deadlines, and ends them all when the
// communicator fails.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "comm/backend/backend.h"
#include "comm/backend/operation.h"
#include "comm/monitor/flight_recorder.h"
#include "comm/monitor/watchdog.h"
#include "comm/progress/engine.h"
#include "comm/queue/tag_matcher.h"

namespace fusecomm {

// What the queue needs from the GPU side. Neither call waits for another thread.
class DeviceControl {
 public:
  // Whether the stream has passed `operation`.
  virtual absl::StatusOr<bool> HasPassed(const Operation& operation) = 0;
  // Ends the kernels that wait for peers. False if a thread is inside NCCL.
  virtual bool TryAbort() = 0;

 protected:
  ~DeviceControl() = default;
};

// Unless noted, methods need the engine's lock.
class OperationQueue final : public Engine::Client {
 public:
  OperationQueue(Engine& engine, int rank, int size, const Settings& settings)
      : engine_(engine),
        rank_(rank),
        matcher_(rank, health_),
        recorder_(rank, size, settings),
        watchdog_(rank, size, settings.timeout, recorder_) {}

  // For building the back end, which Connect() then hands over.
  Health& health() { return health_; }
  LinkListener& listener() { return matcher_; }
  void Connect(std::unique_ptr<Backend> backend);
  void ConnectDevice(DeviceControl* device) { device_ = device; }
  const Backend& backend() const { return *backend_; }
  const FlightRecorder& recorder() const { return recorder_; }

  void Admit(Request& request) override;
  bool Progress() override;
  void CheckHealth(Time now) override;
  Time PrepareToSleep(std::vector<pollfd>& descriptors) override;
  void Awaken() override;

  // Leaves the communicator, with nothing pending unless `health` has failed.
  void Close() { closing_ = true; }

  // These three need no lock.
  size_t pending() const { return pending_.load(std::memory_order_relaxed); }
  bool is_open() const { return state_.load(std::memory_order_acquire) == State::kOpen; }
  bool has_left() const { return state_.load(std::memory_order_acquire) == State::kLeft; }

  // Whether a pending operation has a buffer that starts in this range.
  bool Uses(const std::byte* begin, size_t bytes) const;

 private:
  enum class State : uint8_t { kOpen, kLeaving, kLeft };

  bool ProgressOpen();
  bool ProgressLeaving();
  bool StepCollective();
  bool FollowDevice();
  bool MayStillFinish();
  Task RunWithExtras(const Operation& operation);
  Task Leave();
  void Finish(OperationList& list, Operation& operation, const absl::Status& status);

  Engine& engine_;
  const int rank_;
  Health health_;
  TagMatcher matcher_;
  std::unique_ptr<Backend> backend_;
  DeviceControl* device_ = nullptr;
  FlightRecorder recorder_;
  Watchdog watchdog_;

  std::atomic<State> state_ = State::kOpen;
  std::atomic<size_t> pending_ = 0;
  bool closing_ = false;
  Pending lists_;
  uint64_t started_ = 0;  // Collectives, on the host and on the device.
  bool front_is_running_ = false;
  Task running_;
  Task leaving_;
  std::optional<Time> failed_at_;
  std::optional<Time> device_idle_since_;
};

}  // namespace fusecomm
