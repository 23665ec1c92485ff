#include "comm/progress/engine.h"

#include <sched.h>

#include "absl/cleanup/cleanup.h"

namespace fusecomm {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

constexpr milliseconds kHealthCheckInterval(10);
constexpr size_t kRequestsPerInterval = 10'000;
constexpr milliseconds kLongestSleep(50);
constexpr microseconds kIdleBeforeHook(2);
constexpr milliseconds kLongestSleepWithHook(1);
// Turns that a blocking call takes before it reads the clock: enough for a small one to finish.
constexpr int kQuickTurns = 512;

thread_local Engine::ThreadHooks hooks;

// Returns whether the hook wants the thread to keep polling.
bool CallWhileIdle() {
  const Engine::Hook hook = hooks.while_idle;
  thread_local bool is_inside = false;
  if (std::exchange(is_inside, true)) return false;
  const absl::Cleanup leave = [] { is_inside = false; };
  return hook.function(hook.context) != 0;
}

}  // namespace

Engine::Lock::Lock(Engine& engine) : engine_(engine) {
  if (!engine.mutex_.try_lock()) {
    ++engine.contenders_;
    engine.mutex_.lock();
    --engine.contenders_;
  }
  engine.AdmitArrivals();
}

void Engine::Unlock() {
  const bool changed = std::exchange(changed_, false);
  if (calling_back_.empty()) [[likely]] {
    mutex_.unlock();
    if (changed) WakeSleeper();
    return;
  }
  const std::shared_ptr<Engine> alive = shared_from_this();  // A callback may destroy anything.
  const std::vector<RequestPtr> requests = std::exchange(calling_back_, {});
  mutex_.unlock();
  WakeSleeper();
  for (const RequestPtr& request : requests) {
    request->RunCallbacks();
    WakeSleeper();
  }
}

// The sleeper sets `has_sleeper_` and then looks for news; we made news and now look for it.
void Engine::WakeSleeper() {
  if (has_sleeper_ && !rung_.exchange(true)) handles_.Ring();
}

void Engine::Attach(Client& client) {
  const Lock lock(*this);
  clients_.push_back(&client);
}

bool Engine::IsInUse(std::span<const std::byte> memory) {
  const Lock lock(*this);
  return std::ranges::any_of(clients_, [memory](const Client* each) { return each->Uses(memory); });
}

void Engine::Detach(Client& client) {
  const Lock lock(*this);
  std::erase(clients_, &client);
}

void Engine::Finish(Request& request, const absl::Status& status) {
  mutex_.AssumeHeld();
  changed_ = true;
  if (request.engine_ == nullptr) {
    request.status_ = status;
    request.stage_.store(Request::Stage::kDone, std::memory_order_release);
    return;
  }
  RequestPtr self = std::move(request.self_);
  --pending_;
  if (request.Finish(status)) calling_back_.push_back(std::move(self));
}

void Engine::AdmitArrivals() {
  if (!has_arrivals_) [[likely]]
    return;
  std::vector<Arrival> arrivals;
  {
    const MutexLock lock(arrivals_mutex_);
    arrivals.swap(arrivals_);
    has_arrivals_ = false;
  }
  for (const Arrival& arrival : arrivals) arrival.client->Admit(*arrival.request);
  changed_ = true;
}

bool Engine::ProgressClients() {
  bool worked = false;
  for (Client* client : clients_) worked |= client->Progress();
  changed_ |= worked;
  return worked;
}

void Engine::CheckClients(Time now) {
  for (Client* client : clients_) client->CheckHealth(now);
  // A check walks all that is pending, and must leave most of the time for finishing that.
  next_health_check_ = now + kHealthCheckInterval * (1 + pending_ / kRequestsPerInterval);
}

void Engine::Run(Client& client, Request& request) {
  {
    const Lock lock(*this);
    changed_ = true;
    client.AdmitBlocking(request, crowded_ ? 1 : kQuickTurns);
    if (request.finished()) return;
    for (int turns = crowded_ ? 1 : kQuickTurns; turns > 0; --turns) {
      client.Progress();
      if (request.finished()) return;
      if (contenders_.load(std::memory_order_relaxed) > 0) break;
    }
  }
  WaitUntil([&request] { return request.finished(); });
}

void Engine::Start(Client& client, const RequestPtr& request, bool urgent) {
  request->engine_ = shared_from_this();
  request->client_ = &client;
  request->self_ = request;
  ++pending_;
  if (mutex_.try_lock()) {
    AdmitArrivals();
    client.Admit(*request);
    client.Progress();
    changed_ = true;
    Unlock();
  } else {
    {
      const MutexLock lock(arrivals_mutex_);
      arrivals_.push_back({&client, request.get()});
      has_arrivals_ = true;
    }
    WakeSleeper();
  }
  if (!request->finished()) thread_.Wake(urgent);
}

absl::StatusOr<bool> Engine::Cancel(Request& request) {
  if (request.client_ == nullptr)
    return Invalid("this request cannot be cancelled; only recvs on host memory can");
  const Lock lock(*this);
  if (request.finished()) return false;  // Its client may be gone.
  return request.client_->Cancel(request);
}

bool Engine::Turn(Time now) {
  if (contenders_ > 0 || !mutex_.try_lock()) return false;
  AdmitArrivals();
  if (now >= next_health_check_) CheckClients(now);
  const bool worked = ProgressClients();
  Unlock();
  return worked;
}

Engine::ThreadHooks& Engine::HooksOfThisThread() { return hooks; }

[[gnu::noinline]] bool Engine::WaitUntil(absl::FunctionRef<bool()> done, Time deadline) {
  constexpr milliseconds kTimeBetweenChecks(100);
  const Hook& interrupt_check = hooks.interrupt_check;
  while (deadline == Time::max() && interrupt_check.function != nullptr) {
    if (WaitUntil(done, Now() + kTimeBetweenChecks)) return true;
    if (interrupt_check.function(interrupt_check.context) == 0) continue;
    const Lock lock(*this);
    for (Client* client : clients_) client->Interrupt();
  }
  ++waiters_;
  const bool reached = Drive(done, deadline, {.spin = microseconds(20), .yield = milliseconds(1)});
  if (--waiters_ == 0 && pending_ > 0) thread_.Wake(/*urgent=*/false);
  return reached;
}

bool Engine::Drive(absl::FunctionRef<bool()> done, Time deadline, WaitPolicy policy) {
  if (crowded_) policy.spin = {};
  Time last_work = Now();
  for (Time now = last_work; !done(); now = Now()) {
    const bool worked = Turn(now);
    if (now >= deadline) return done();
    const Duration idle = now - last_work;
    Time wake_by = deadline;
    if (!worked && idle >= kIdleBeforeHook && hooks.while_idle.function != nullptr)
      wake_by = CallWhileIdle() ? now : std::min(deadline, now + kLongestSleepWithHook);
    if (worked || (idle >= policy.spin + policy.yield && wake_by > now && Sleep(done, wake_by))) {
      last_work = Now();
    } else if (idle >= policy.spin && policy.yield > Duration::zero()) {
      sched_yield();
    }
  }
  return true;
}

// Returns whether it found work, before or after sleeping.
bool Engine::Sleep(absl::FunctionRef<bool()> done, Time deadline) {
  const Lock lock(*this);
  Time until = std::min(deadline, Now() + kLongestSleep);
  if (ProgressClients() || changed_) return true;
  if (has_sleeper_) {
    if (!done()) sleeper_woke_.wait_until(mutex_, until);
    return false;
  }

  rung_ = false;
  has_sleeper_ = true;
  descriptors_.assign(1, {.fd = handles_.doorbell.get(), .events = POLLIN});
  for (Client* client : clients_) until = std::min(until, client->PrepareToSleep(descriptors_));
  // Peers ring only for news that they make from now on, so look once more for earlier news.
  bool worked = ProgressClients() || has_arrivals_ || done();
  if (!worked) {
    mutex_.unlock();
    PollUntil(descriptors_, until);
    if (descriptors_[0].revents != 0) handles_.ClearDoorbell();
    ++contenders_;
    mutex_.lock();
    --contenders_;
  }
  has_sleeper_ = false;
  for (Client* client : clients_) client->Awaken();
  sleeper_woke_.notify_all();
  worked = worked || ProgressClients();
  if (!worked && (pending_ < kRequestsPerInterval || Now() >= next_health_check_))
    CheckClients(Now());  // The news may be a peer's end.
  return worked;
}

void Engine::EnableProgressThread() {
  if (thread_.running()) return;
  thread_.Launch([weak = weak_from_this()] {
    if (const std::shared_ptr<Engine> engine = weak.lock()) engine->RunInBackground();
  });
}

// The thread shares a core with the caller's computation, so it hardly spins and never yields.
void Engine::RunInBackground() {
  if (waiters_ > 0) return;
  Poll();  // Even idle communicators answer their peers.
  Drive([this] { return pending_ == 0 || waiters_ > 0; }, Time::max(),
        {.spin = microseconds(10), .yield = {}});
}

}  // namespace fusecomm
