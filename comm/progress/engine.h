// The progress engine: it drives all of a rank's communicators, so that waiting on one never
// starves another. Whoever waits or polls drives it; the progress thread does when nobody else
// does.
#pragma once

#include <poll.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "comm/os/mutex.h"
#include "comm/os/process_handles.h"
#include "comm/progress/client.h"
#include "comm/progress/progress_thread.h"
#include "comm/progress/request.h"

namespace fusecomm {

class Engine : public std::enable_shared_from_this<Engine> {
 public:
  using Client = EngineClient;

  // Holds the engine's lock. Those who drive the engine step aside for it.
  class ABSL_SCOPED_LOCKABLE Lock {
   public:
    explicit Lock(Engine& engine) ABSL_EXCLUSIVE_LOCK_FUNCTION(engine.mutex_);
    Lock(const Lock&) = delete;
    ~Lock() ABSL_UNLOCK_FUNCTION() { engine_.Unlock(); }

   private:
    Engine& engine_;
  };

  explicit Engine(ProcessHandles handles) : handles_(std::move(handles)) {}

  const ProcessHandles& handles() const { return handles_; }

  // From now on, waiting gives up the core at once: the rank that is waited for may need it.
  void NoteCrowded() { crowded_ = true; }
  // Some communicator's settings let it be enabled.
  void AllowProgressThread() { allows_thread_ = true; }
  bool allows_progress_thread() const { return allows_thread_; }
  void EnableProgressThread();
  void WakeProgressThread() { thread_.Wake(/*urgent=*/true); }

  void Attach(Client& client);
  void Detach(Client& client);
  bool IsInUse(std::span<const std::byte> memory);
  // For clients, which hold the lock.
  void Finish(Request& request, const absl::Status& status);
  uint64_t CountCall() { return ++calls_; }

  // Starts `request` and waits for it.
  void Run(Client& client, Request& request);

  // Starts `request` without waiting for another thread's work. An urgent one is worth waking the
  // progress thread for, even if it has only just lain down.
  void Start(Client& client, const RequestPtr& request, bool urgent);

  absl::StatusOr<bool> Cancel(Request& request);

  // One turn, unless another thread is at it.
  void Poll() { Turn(Now()); }

  struct Hook {
    int (*function)(void* context) = nullptr;
    void* context = nullptr;
  };
  // What the calling thread's waits call. request.h of the C ABI has the contracts.
  struct ThreadHooks {
    Hook interrupt_check;
    Hook while_idle;
  };
  static ThreadHooks& HooksOfThisThread();

  // Drives the engine until `done`, which is called often, with and without the lock.
  bool WaitUntil(absl::FunctionRef<bool()> done, Time deadline = Time::max());

  // Something that a waiter's `done` may depend on has changed outside the lock.
  void WakeSleeper();

 private:
  struct WaitPolicy {
    Duration spin;
    Duration yield;
  };
  struct Arrival {
    Client* client;
    Request* request;
  };

  bool Drive(absl::FunctionRef<bool()> done, Time deadline, WaitPolicy policy);
  void RunInBackground();
  bool Turn(Time now);
  bool Sleep(absl::FunctionRef<bool()> done, Time deadline);

  void AdmitArrivals() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool ProgressClients() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CheckClients(Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Unlock() ABSL_UNLOCK_FUNCTION(mutex_);

  const ProcessHandles handles_;
  std::atomic<bool> crowded_ = false;
  std::atomic<bool> allows_thread_ = false;
  std::atomic<int> contenders_ = 0;
  std::atomic<int> waiters_ = 0;
  std::atomic<size_t> pending_ = 0;  // Requests that were started without waiting.

  Mutex mutex_;
  uint64_t calls_ = 0;
  std::vector<Client*> clients_ ABSL_GUARDED_BY(mutex_);
  std::vector<RequestPtr> calling_back_ ABSL_GUARDED_BY(mutex_);
  Time next_health_check_ ABSL_GUARDED_BY(mutex_);
  bool changed_ ABSL_GUARDED_BY(mutex_) = false;  // Something has happened since it was locked.

  // One thread sleeps on the descriptors; others who want to sleep wait for it to wake.
  std::atomic<bool> has_sleeper_ = false;
  std::atomic<bool> rung_ = false;
  std::condition_variable_any sleeper_woke_;
  std::vector<pollfd> descriptors_;  // The sleeper's.

  Mutex arrivals_mutex_;
  std::vector<Arrival> arrivals_ ABSL_GUARDED_BY(arrivals_mutex_);
  std::atomic<bool> has_arrivals_ = false;

  ProgressThread thread_;
};

}  // namespace fusecomm
