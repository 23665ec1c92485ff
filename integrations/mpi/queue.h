// The operations of one communicator that nobody blocks on. They start in order, and small
// all-reduces among them are fused.
//
// MPI lets each rank test and wait where it likes, so no rank knows how many calls the others have
// started. When it needs a result, a rank therefore offers the number of small all-reduces at the
// front of its queue, and all take the minimum. That many then go in buckets, by type
// and op. If the minimum is 1 again and again, the ranks ask less and less often.
//
// Any thread may make progress. If the program's threads do not, a ticker does.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "integrations/mpi/communicator.h"
#include "integrations/mpi/datatype.h"

namespace fusecomm::mpi {

class Operation {
 public:
  struct Fusable {
    const std::byte* in;
    std::byte* out;
    size_t bytes;
    Reduction reduction;
    uint64_t digest;  // Of this call and all before it, which stands in for comparing each.
  };

  virtual ~Operation() = default;

  // Makes one call of the library, with `request` as its last argument.
  virtual fusecomm_status Start(fusecomm_comm* comm, fusecomm_request** request) = 0;
  // After it has succeeded, on any thread.
  virtual void Verify(Communicator& /*comm*/) {}

  bool is_done() const { return state_.load(std::memory_order_acquire) != State::kPending; }
  bool has_failed() const { return state_.load(std::memory_order_acquire) == State::kFailed; }

  std::optional<Fusable> fusable;

 private:
  friend class Queue;
  enum class State { kPending, kSucceeded, kFailed };
  std::atomic<State> state_ = State::kPending;
};

class Queue {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Queue(Communicator& comm);
  ~Queue();

  void Push(std::shared_ptr<Operation> operation);
  // Operations that are not done.
  size_t size() const { return size_.load(std::memory_order_acquire); }

  // These waits keep the MPI and all queues going, so only a thread inside an MPI call may use
  // them.
  void WaitFor(const Operation& operation);
  void WaitForSize(size_t most, Clock::time_point deadline = Clock::time_point::max());

  // Never blocks. Returns whether some queue has operations that it has not started.
  static bool ProgressAll();
  static void StopTicker();

  uint64_t fused_calls() const { return fused_calls_; }
  uint64_t fused_all_reduces() const { return fused_all_reduces_; }

 private:
  // One call of the library.
  struct Flight {
    fusecomm_request* request = nullptr;
    std::shared_ptr<Operation> alone;
    std::vector<std::shared_ptr<Operation>> fused;
    std::vector<std::byte> bucket;
  };

  void Progress();
  void StartWaiting(bool may_ask);
  void StartAlone();
  void StartFused(size_t calls);
  void Ask();
  // Whether `request` is complete. It is then released, and `has_succeeded` is set.
  bool Test(fusecomm_request*& request, bool& has_succeeded);
  void Finish(Operation& operation, bool has_succeeded);

  Communicator& comm_;
  std::atomic<size_t> size_ = 0;
  std::atomic<bool> has_waiting_ = false;

  std::mutex mutex_;  // Guards the rest.
  std::deque<std::shared_ptr<Operation>> waiting_;
  std::deque<Flight> flights_;
  fusecomm_request* question_ = nullptr;  // The all-reduce of `started_by_all_`.
  int32_t started_by_all_ = 0;
  int calls_until_question_ = 0;
  int pause_ = 0;  // In calls, after the next answer of 1.
  uint64_t fused_calls_ = 0;
  uint64_t fused_all_reduces_ = 0;
};

// While it lasts, this thread's waits inside fusecomm keep the MPI and all queues going.
class WaitHook {
 public:
  WaitHook() {
    fusecomm_get_wait_hook(&hook_before_, &context_before_);
    fusecomm_set_wait_hook(Progress, this);
  }
  ~WaitHook() { fusecomm_set_wait_hook(hook_before_, context_before_); }

 private:
  // It never lets the thread sleep, since a peer's one-sided calls may need this rank at any time.
  static int Progress(void* self) {
    // Where ranks share cores, most waits end after a few turns, and the MPI would yield again.
    if (static_cast<WaitHook*>(self)->quick_turns_-- > 0) return 1;
    static_cast<WaitHook*>(self)->quick_turns_ = 0;
    Queue::ProgressAll();
    pmpi.Progress();
    return 1;
  }

  mutable int quick_turns_ = 16;
  int (*hook_before_)(void*);
  void* context_before_;
};

// For the turns of a loop that polls: lets other threads run if it goes on for long.
class Backoff {
 public:
  // Returns whether the wait has been long.
  bool Pause();

 private:
  int turns_ = 0;
};

}  // namespace fusecomm::mpi
