#include "comm/host_queue.h"

#include <new>

#include "comm/blame.h"
#include "comm/kernels/copy_list.h"

namespace fusecomm {
namespace {

// A roll call starts this long before a deadline, so that the answers are in when it passes.
constexpr std::chrono::milliseconds kRollCallTime(400);

}  // namespace

void HostQueue::Connect(std::unique_ptr<Backend> backend) {
  backend_ = std::move(backend);
  mailbox_.Connect(*backend_);
}

void HostQueue::Admit(Request& request) {
  auto& operation = static_cast<Operation&>(request);
  if (state_.load(std::memory_order_relaxed) == State::kLeft) [[unlikely]] {
    return engine_.Finish(operation,
                          health_.ok() ? Invalid("the communicator is closed") : health_.status());
  }
  backend_->Settle();  // A call must not succeed on a communicator that a peer has failed.
  pending_.store(pending() + 1, std::memory_order_relaxed);
  if (operation.call != nullptr) {
    operation.sequence = ++started_;
    collectives_.Append(operation);
  } else {
    batches_.Append(operation);
    if (health_.ok()) mailbox_.Post(operation);
  }
}

void HostQueue::Finish(OperationList& list, Operation& operation, const absl::Status& status) {
  list.Remove(operation);
  pending_.store(pending() - 1, std::memory_order_relaxed);
  engine_.Finish(operation, status);
}

bool HostQueue::Progress() {
  if (!health_.ok() || closing_) [[unlikely]] return ProgressLeaving();
  if (pending() == 0) return false;
  try {
    return ProgressOpen() || !health_.ok();
  } catch (const std::bad_alloc&) {
    health_.Fail(Exhausted("rank ", rank_, " is out of memory"));
    return true;
  }
}

bool HostQueue::ProgressOpen() {
  bool worked = StepCollective();
  if (!worked || !batches_.empty()) worked |= backend_->Progress(!batches_.empty());
  for (Operation* batch : mailbox_.finished()) {
    Finish(batches_, *batch, absl::OkStatus());
    worked = true;
  }
  mailbox_.finished().clear();
  backend_->Settle();
  return worked;
}

bool HostQueue::StepCollective() {
  Operation* const operation = collectives_.front();
  if (operation == nullptr) return false;
  if (!std::exchange(front_is_running_, true)) {
    const CallOptions& options = *operation->options;
    const bool plain = options.prerequisite == nullptr && options.before == nullptr && options.after == nullptr;
    running_ = plain ? backend_->Run(*operation->call, operation->sequence) : RunWithExtras(*operation);
  }
  const bool worked = running_.Step();
  if (!running_.done()) return worked;
  running_ = {};
  front_is_running_ = false;
  backend_->Finished(operation->sequence);
  Finish(collectives_, *operation, absl::OkStatus());
  return true;
}

Task HostQueue::RunWithExtras(const Operation& operation) {
  const CallOptions& options = *operation.options;
  if (const Request* prerequisite = options.prerequisite.get()) {
    co_await Until([prerequisite] { return prerequisite->finished(); });
    if (!prerequisite->status().ok()) co_await health_.Halt(prerequisite->status());
  }
  if (options.before != nullptr) co_await kernels::RunCopies(*options.before);
  co_await backend_->Run(*operation.call, operation.sequence);
  if (options.after != nullptr) co_await kernels::RunCopies(*options.after);
}

// Pending operations end only after the back end has let go of their buffers.
bool HostQueue::ProgressLeaving() {
  if (state_ == State::kLeft) return false;
  if (state_.exchange(State::kLeaving) == State::kOpen) leaving_ = backend_->Leave(health_.status());
  bool worked = leaving_.Step();
  if (!leaving_.done()) return backend_->Progress(/*messages=*/false) || worked;
  running_ = {};
  mailbox_.Clear();
  while (!collectives_.empty()) Finish(collectives_, *collectives_.front(), health_.status());
  while (!batches_.empty()) Finish(batches_, *batches_.front(), health_.status());
  state_ = State::kLeft;
  return true;
}

void HostQueue::Patrol(Time now) {
  if (state_ != State::kOpen) return;
  const Operation* running = collectives_.front();
  backend_->Patrol(started_, running != nullptr ? running->call : nullptr,
                   running != nullptr ? running->sequence : 0);
  for (const Operation* batch = batches_.front(); batch != nullptr; batch = batch->next) {
    health_.Fail(BlameDeparted(*batch, rank_, size_, *backend_));
  }
  CheckDeadlines(now);
}

Duration HostQueue::TimeoutOf(const Operation& operation) const {
  return operation.options->timeout > Duration::zero() ? operation.options->timeout : timeout_;
}

void HostQueue::CheckDeadlines(Time now) {
  const Operation* most_urgent = nullptr;
  Time earliest = Time::max();
  for (const OperationList* list : {&collectives_, &batches_}) {
    for (Operation* operation = list->front(); operation != nullptr; operation = operation->next) {
      const Time deadline = operation->deadline.value_or(now + TimeoutOf(*operation));
      operation->deadline = deadline;
      const bool waiting = operation->call != nullptr || operation->unfinished_transfers > 0;
      if (waiting && deadline < earliest) {
        earliest = deadline;
        most_urgent = operation;
      }
    }
  }
  if (most_urgent == nullptr || now + kRollCallTime < earliest) {
    roll_call_started_.reset();
  } else if (!roll_call_started_) {
    roll_call_started_ = now;
    backend_->StartRollCall();
  } else if (now >= std::max(earliest, *roll_call_started_ + kRollCallTime)) {
    // A collective that has not begun is held up by the one that has.
    const Operation& stuck = most_urgent->call != nullptr ? *collectives_.front() : *most_urgent;
    health_.Fail(BlameLate(stuck, TimeoutOf(*most_urgent), rank_, size_, *backend_));
  }
}

Time HostQueue::PrepareToSleep(std::vector<pollfd>& descriptors) {
  // Patrols see to an idle communicator often enough, and its peers are spared the ringing.
  if (state_ == State::kLeft || (pending() == 0 && state_ == State::kOpen)) return Time::max();
  return backend_->PrepareToSleep(descriptors) ? Time::max() : Time();
}

void HostQueue::Awaken() { backend_->Awaken(); }

bool HostQueue::Uses(const std::byte* begin, size_t bytes) const {
  const auto inside = [&](const void* data) {
    return reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(begin) < bytes;
  };
  for (const Operation* next = collectives_.front(); next != nullptr; next = next->next) {
    if (inside(next->call->in) || inside(next->call->out)) return true;
  }
  for (const Operation* next = batches_.front(); next != nullptr; next = next->next) {
    for (const Operation::Transfer& transfer : next->transfers) {
      if (inside(transfer.message.data)) return true;
    }
  }
  return false;
}

}  // namespace fusecomm
