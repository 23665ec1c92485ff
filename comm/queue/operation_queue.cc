#include "comm/queue/operation_queue.h"

#include <algorithm>
#include <new>

#include "comm/memory/host/copy_list.h"

namespace fusecomm {

using std::chrono::microseconds;
using std::chrono::milliseconds;

void OperationQueue::Connect(std::unique_ptr<Backend> backend) {
  backend_ = std::move(backend);
  matcher_.Connect(*backend_);
}

void OperationQueue::Admit(Request& request) {
  auto& operation = static_cast<Operation&>(request);
  if (state_.load(std::memory_order_relaxed) == State::kLeft) [[unlikely]] {
    return engine_.Finish(operation,
                          health_.ok() ? Invalid("the communicator is closed") : health_.status());
  }
  backend_->Settle();  // A call must not succeed on a communicator that a peer has failed.
  pending_.store(pending() + 1, std::memory_order_relaxed);
  if (operation.call != nullptr) operation.sequence = ++started_;
  recorder_.Started(operation);
  if (operation.on_device()) {
    lists_.on_device.Append(operation);
  } else if (operation.call != nullptr) {
    lists_.collectives.Append(operation);
  } else {
    lists_.batches.Append(operation);
    if (health_.ok()) matcher_.Post(operation);
  }
}

void OperationQueue::Finish(OperationList& list, Operation& operation, const absl::Status& status) {
  list.Remove(operation);
  pending_.store(pending() - 1, std::memory_order_relaxed);
  recorder_.Ended(operation, status.ok());
  engine_.Finish(operation, status);
}

bool OperationQueue::Progress() {
  if (!health_.ok() || closing_) [[unlikely]]
    return ProgressLeaving();
  if (pending() == 0) return false;
  try {
    return ProgressOpen() || !health_.ok();
  } catch (const std::bad_alloc&) {
    front_is_running_ = false;
    health_.Fail(Exhausted("rank ", rank_, " is out of memory"));
    return true;
  }
}

bool OperationQueue::ProgressOpen() {
  bool worked = StepCollective();
  const bool messages = !lists_.batches.empty();
  if (!worked || messages) worked |= backend_->Progress(messages);
  for (Operation* batch : matcher_.finished()) {
    Finish(lists_.batches, *batch, absl::OkStatus());
    worked = true;
  }
  matcher_.finished().clear();
  if (!lists_.on_device.empty()) [[unlikely]]
    worked |= FollowDevice();
  backend_->Settle();
  return worked;
}

bool OperationQueue::StepCollective() {
  Operation* const operation = lists_.collectives.front();
  if (operation == nullptr) return false;
  if (!front_is_running_) {
    if (!lists_.on_device.empty() && operation->call->collective == Collective::kBarrier &&
        lists_.on_device.HasCollectiveBefore(operation->sequence)) [[unlikely]] {
      return false;
    }
    front_is_running_ = true;
    const CallOptions& options = *operation->options;
    const bool plain =
        options.prerequisite == nullptr && options.before == nullptr && options.after == nullptr;
    running_ =
        plain ? backend_->Run(*operation->call, operation->sequence) : RunWithExtras(*operation);
  }
  const bool worked = running_.Step();
  if (!running_.done()) return worked;
  running_ = {};
  front_is_running_ = false;
  backend_->Finished(operation->sequence);
  Finish(lists_.collectives, *operation, absl::OkStatus());
  return true;
}

Task OperationQueue::RunWithExtras(const Operation& operation) {
  const CallOptions& options = *operation.options;
  if (const Request* prerequisite = options.prerequisite.get()) {
    co_await Until([prerequisite] { return prerequisite->finished(); });
    if (!prerequisite->status().ok()) co_await health_.Halt(prerequisite->status());
  }
  if (options.before != nullptr) co_await kernels::RunCopies(*options.before);
  co_await backend_->Run(*operation.call, operation.sequence);
  if (options.after != nullptr) co_await kernels::RunCopies(*options.after);
}

bool OperationQueue::FollowDevice() {
  if (lists_.on_device.back()->enqueueing) return false;  // Polling now would only delay its start.
  Operation& operation = *lists_.on_device.front();
  // A stream goes on even when what it waited for was aborted.
  if (const Request* prerequisite = operation.options->prerequisite.get()) {
    if (!prerequisite->finished()) return false;
    health_.Fail(prerequisite->status());
  }
  const absl::StatusOr<bool> passed = device_->HasPassed(operation);
  if (!passed.ok()) health_.Fail(WithContext(absl::StrCat("rank ", rank_), passed.status()));
  if (!health_.ok() || !*passed) return false;
  Finish(lists_.on_device, operation, absl::OkStatus());
  device_idle_since_.reset();
  return true;
}

// News of a failure in a later call can overtake the last message of a small one. That works on
// copies, so it is right if it completes, and the failure then shows at the call that caused it.
bool OperationQueue::MayStillFinish() {
  constexpr milliseconds kGrace(20);
  constexpr size_t kLargestCopiedBytes = 16 * kKiB;
  if (state_ != State::kOpen || !front_is_running_) return false;
  const Call& call = *lists_.collectives.front()->call;
  const Time now = Now();
  failed_at_ = failed_at_.value_or(now);
  return call.counts.empty() && call.bytes() <= kLargestCopiedBytes / recorder_.size() &&
         now < *failed_at_ + kGrace;
}

Task OperationQueue::Leave() {
  constexpr std::chrono::seconds kLongestDrain(5);
  if (!health_.ok()) recorder_.Failed(health_.status());
  co_await backend_->Leave(health_.status());
  if (device_ == nullptr || health_.ok()) co_return;
  co_await Until([this] { return device_->TryAbort(); });
  const Time deadline = Now() + kLongestDrain;
  for (const Operation* next = lists_.on_device.front(); next != nullptr; next = next->next) {
    co_await Until([&] {
      return !next->enqueueing && (device_->HasPassed(*next).value_or(true) || Now() > deadline);
    });
  }
}

// Pending operations end only after the back ends have let go of their buffers.
bool OperationQueue::ProgressLeaving() {
  if (state_ == State::kLeft) return false;
  if (MayStillFinish()) {
    const bool worked = StepCollective() || backend_->Progress(/*messages=*/false);
    backend_->Settle();
    return worked;
  }
  if (state_.exchange(State::kLeaving) == State::kOpen) leaving_ = Leave();
  const bool worked = leaving_.Step();
  if (!leaving_.done()) return backend_->Progress(/*messages=*/false) || worked;

  running_ = {};
  matcher_.Clear();
  const absl::Status failure = recorder_.WithLastCollectives(health_.status());
  for (OperationList* list : {&lists_.collectives, &lists_.batches, &lists_.on_device}) {
    while (!list->empty()) Finish(*list, *list->front(), failure);
  }
  state_ = State::kLeft;
  return true;
}

void OperationQueue::CheckHealth(Time now) {
  if (state_ != State::kOpen) return;
  const Operation* running = lists_.collectives.front();
  backend_->CheckHealth(started_, running != nullptr ? running->call : nullptr,
                        running != nullptr ? running->sequence : 0);
  health_.Fail(watchdog_.CheckHealth(now, lists_, *backend_));
}

Time OperationQueue::PrepareToSleep(std::vector<pollfd>& descriptors) {
  // Health checks see to an idle communicator often enough, and its peers are spared the ringing.
  if (state_ == State::kLeft || (pending() == 0 && state_ == State::kOpen)) return Time::max();
  if (!backend_->PrepareToSleep(descriptors)) return {};
  const Time now = Now();
  if (!health_.ok()) return now + milliseconds(2);
  if (lists_.on_device.empty()) return Time::max();
  // A GPU wakes nobody. Sleeps grow with the wait, so they add at most an eighth to it.
  device_idle_since_ = device_idle_since_.value_or(now);
  return now +
         std::clamp<Duration>((now - *device_idle_since_) / 8, microseconds(50), milliseconds(10));
}

void OperationQueue::Awaken() { backend_->Awaken(); }

bool OperationQueue::Uses(const std::byte* begin, size_t bytes) const {
  const auto inside = [&](const void* data) {
    return reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(begin) < bytes;
  };
  for (const OperationList* list : lists_.all()) {
    for (const Operation* next = list->front(); next != nullptr; next = next->next) {
      if (next->call != nullptr && (inside(next->call->in) || inside(next->call->out))) return true;
      for (const Operation::Transfer& transfer : next->transfers) {
        if (inside(transfer.message.data)) return true;
      }
    }
  }
  return false;
}

}  // namespace fusecomm
