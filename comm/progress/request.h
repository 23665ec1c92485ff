// The handle of an operation in flight. Every operation has this one contract.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "comm/os/clock.h"
#include "comm/os/descriptor.h"
#include "comm/os/mutex.h"
#include "comm/os/status.h"

namespace fusecomm {

class Engine;
class EngineClient;

// Any thread may use a request. It may outlive its communicator, and completes even if dropped.
class Request {
 public:
  using Callback = std::function<void(const absl::Status&)>;

  Request() = default;
  Request(const Request&) = delete;
  virtual ~Request() = default;

  // The operation has let go of its buffers, and status() is its outcome.
  bool finished() const { return stage_.load(std::memory_order_acquire) != Stage::kPending; }
  // Its callbacks have returned too, unless the caller is inside one of them.
  bool done() const;
  const absl::Status& status() const { return status_; }

  // Advances all operations a little. Calling only this is enough to complete one.
  bool Test();
  bool WaitUntil(Time deadline);
  absl::Status Wait();

  // Runs `callback` once the operation has finished, outside all locks: at once if it has, and
  // otherwise on the thread that finishes it.
  void OnCompletion(Callback callback);

  // An event descriptor that becomes readable once the request is done, without a waiter's help.
  absl::StatusOr<int> OpenEvent();
  void CloseEvent();

  // Returns whether it has ended the operation without any effect.
  absl::StatusOr<bool> Cancel();

  // Whether the operation runs on a stream, where the host may be far ahead of it.
  virtual bool IsOnStream() { return false; }
  // Makes later work on `stream` follow such an operation, without blocking the host.
  virtual absl::Status OrderStream(void* stream);
  // That if it runs on a stream, and otherwise Wait().
  absl::Status Await(void* stream) { return IsOnStream() ? OrderStream(stream) : Wait(); }

 protected:
  // Someone is about to test or wait.
  virtual void StartIfDeferred() {}

 private:
  friend class Engine;
  friend class Promise;
  friend std::optional<size_t> WaitAny(std::span<Request* const> requests, Time deadline);
  enum class Stage : uint8_t { kPending, kCallingBack, kDone };

  // Returns whether there are callbacks, which RunCallbacks() must then run.
  bool Finish(const absl::Status& status);
  void RunCallbacks();
  void MarkDone() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<Stage> stage_ = Stage::kPending;  // Its release publishes `status_`.
  absl::Status status_;
  std::shared_ptr<Engine> engine_;  // Null in a blocking call's request, which nobody else sees.
  EngineClient* client_ = nullptr;  // Null in a promise.
  std::shared_ptr<Request> self_;   // While pending.
  std::atomic<std::thread::id> calling_back_;
  Mutex mutex_;
  std::vector<Callback> callbacks_ ABSL_GUARDED_BY(mutex_);
  Descriptor event_ ABSL_GUARDED_BY(mutex_);
};

using RequestPtr = std::shared_ptr<Request>;

// A request that a higher layer completes, for work that it has yet to start or to finish.
class Promise : public Request, public std::enable_shared_from_this<Promise> {
 public:
  explicit Promise(Engine& engine);
  // For work that turns out not to be needed.
  static RequestPtr Resolved(Engine& engine);

  // Call one of these once, outside the engine's lock.
  void Resolve(const absl::Status& status);
  void Follow(const RequestPtr& work);

  absl::Status OrderStream(void* stream) override;
  bool IsOnStream() override;

 private:
  // Null if there is nothing to follow, yet or any more.
  RequestPtr StartedWork();

  Mutex work_mutex_;
  std::weak_ptr<Request> work_ ABSL_GUARDED_BY(work_mutex_);  // Pending work keeps itself alive.
};

// The index of a request that is done, or nothing at `deadline`. Null entries are passed over; at
// least one must not be null.
std::optional<size_t> WaitAny(std::span<Request* const> requests, Time deadline = Time::max());

// Waits for all, even after one has failed, and returns the first failure.
absl::Status WaitAll(std::span<const RequestPtr> requests);

}  // namespace fusecomm
