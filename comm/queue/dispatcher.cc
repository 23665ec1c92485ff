#include "comm/queue/dispatcher.h"

#include <algorithm>
#include <new>

namespace fusecomm {

using std::chrono::milliseconds;

Dispatcher::Dispatcher(Engine& engine, Monitor& monitor, int rank, int size)
    : rank_(rank), size_(size), shared_{engine, monitor} {
  for (auto& queue : queues_) queue = std::make_unique<OperationQueue>(rank, shared_);
}

[[gnu::noinline]] void Dispatcher::Admit(Request& request) {
  auto& operation = static_cast<Operation&>(request);
  if (state_.load(std::memory_order_relaxed) == State::kLeft) [[unlikely]] {
    return shared_.engine.Finish(
        operation, health().ok() ? Invalid("the communicator is closed") : health().status());
  }
  channel().Notify();  // A call must not succeed on a communicator that a peer has failed.
  if (operation.call != nullptr) operation.sequence = ++started_;
  QueueFor(operation.options->location.memory).Admit(operation);
  if (operation.comparison != nullptr) [[unlikely]] {
    operation.comparison->sequence = operation.sequence;
    operation.comparison->serial = operation.serial;
    control().Admit(*operation.comparison);
  }
}

void Dispatcher::AdmitBlocking(Request& request, int polls) {
  auto& operation = static_cast<Operation&>(request);
  if (operation.call != nullptr && pending() == 0 && !closing_) {
    channel().Notify();
    operation.sequence = started_ + 1;
    if (health().ok() && QueueFor(operation.options->location.memory).RunSmall(operation, polls)) {
      ++started_;
      return;
    }
  }
  Admit(request);
}

// No exception may reach the engine, whose lock is held and whose requests are pending.
[[gnu::noinline]] bool Dispatcher::Progress() try {
  if (!health().ok() || closing_) [[unlikely]]
    return ProgressLeaving();
  if (pending() == 0) return false;
  bool worked = false;
  for (const auto& queue : queues_) {
    if (queue == queues_.front() || !queue->pending().in_order.empty())
      worked |= queue->Progress(IsHeldBack(*queue));
  }
  return worked || !health().ok();
} catch (const std::bad_alloc&) {
  health().Fail(out_of_memory_);
  return true;
}

// A barrier follows all earlier collectives, whatever their memory.
bool Dispatcher::IsHeldBack(const OperationQueue& queue) const {
  const Operation* const first = queue.pending().in_order.front();
  return first != nullptr && first->call != nullptr &&
         first->call->collective == Collective::kBarrier && first->stands_for == nullptr &&
         std::ranges::any_of(queues_, [first](const auto& other) {
           return other->pending().in_order.HasCollectiveBefore(first->sequence);
         });
}

// News of a failure in a later call can overtake the last message of a small one. That works on
// copies, so it is right if it completes, and the failure then shows at the call that caused it.
bool Dispatcher::MayStillFinish() {
  constexpr milliseconds kGrace(20);
  constexpr size_t kLargestCopiedBytes = 16 * kKiB;
  const Operation* const running = control().running();
  if (state_ != State::kOpen || running == nullptr || !failed_at_ || !gives_grace_) return false;
  return running->call->counts.empty() && running->call->bytes() <= kLargestCopiedBytes / size_ &&
         Now() < *failed_at_ + kGrace;
}

void Dispatcher::FailAtOnce(const absl::Status& failure) {
  health().Fail(failure);
  gives_grace_ = false;
  Progress();
}

// The peers hear of it first, so that they do not take what an abort leaves for a result.
Task Dispatcher::Leave() {
  shared_.monitor.Left(health().status());
  for (const auto& queue : queues_)
    co_await queue->backend().Leave(health().status(), queue->pending().in_order);
}

// Pending operations end only after the back ends have let go of their buffers.
bool Dispatcher::ProgressLeaving() {
  if (state_ == State::kLeft) return false;
  if (!health().ok() && !failed_at_) {
    failed_at_ = Now();
    if (absl::IsUnavailable(health().status()) || absl::IsDeadlineExceeded(health().status()))
      health().Attribute(detector_->CheckOwnResources());
    for (const auto& queue : queues_) {
      if (StreamLauncher* const launcher = queue->backend().parts().launcher)
        launcher->NoteFailure(health().status());
    }
    if (partner_ != nullptr && partner_->health().ok()) partner_->FailAtOnce(health().status());
  }
  if (MayStillFinish()) {
    const bool worked = control().StepInOrder() || channel().Progress(/*messages=*/false);
    channel().Notify();
    return worked;
  }
  if (state_.exchange(State::kLeaving) == State::kOpen) leaving_ = Leave();
  const bool worked = leaving_.Step();
  if (!leaving_.done()) return channel().Progress(/*messages=*/false) || worked;

  const absl::Status failure = shared_.monitor.recorder().WithLastCollectives(health().status());
  for (const auto& queue : queues_) queue->Clear(failure);
  state_ = State::kLeft;
  return true;
}

void Dispatcher::CheckHealth(Time now) try {
  constexpr int kMostTurns = 256;
  if (state_ != State::kOpen) return;
  detector_->CheckHealth(started_);
  // Delivers what departed ranks sent last, and answers pings.
  for (int turn = 0; turn < kMostTurns && channel().Progress(/*messages=*/true); ++turn) {
  }
  channel().Notify();
  std::array<const Pending*, kMemoryKinds.size()> all{};
  std::ranges::transform(queues_, all.begin(), [](const auto& queue) { return &queue->pending(); });
  health().Fail(shared_.monitor.CheckHealth(now, all, *detector_));
  health().Fail(control().matcher().CheckClosing(control().pending(), size_));
} catch (const std::bad_alloc&) {
  health().Fail(out_of_memory_);
}

Time Dispatcher::PrepareToSleep(std::vector<pollfd>& descriptors) {
  // Health checks see to an idle communicator often enough, and its peers are spared the ringing.
  if (state_ == State::kLeft || (pending() == 0 && state_ == State::kOpen)) return Time::max();
  Time until = health().ok() ? Time::max() : Now() + milliseconds(2);
  for (const auto& queue : queues_)
    until = std::min(until, queue->backend().PrepareToSleep(descriptors));
  return until;
}

void Dispatcher::Interrupt() {
  if (pending() > 0)
    health().Fail(Error(absl::StatusCode::kAborted, "rank ", rank_, " was interrupted"));
}

absl::StatusOr<bool> Dispatcher::Cancel(Request& request) {
  auto& operation = static_cast<Operation&>(request);
  if (operation.call != nullptr || operation.on_stream ||
      std::ranges::any_of(operation.transfers, [](auto& each) { return each.message.is_send; })) {
    return Invalid(Describe(operation), " cannot be cancelled; only recvs on host memory can");
  }
  return health().ok() && control().Cancel(operation);
}

bool Dispatcher::Uses(std::span<const std::byte> memory) const {
  return deferred_buffers_.AnyIn(memory) ||
         std::ranges::any_of(queues_, [memory](const auto& queue) { return queue->Uses(memory); });
}

void Dispatcher::Awaken() { channel().Awaken(); }

}  // namespace fusecomm
