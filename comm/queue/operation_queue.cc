#include "comm/queue/operation_queue.h"

#include "comm/backend/comparison.h"
#include "comm/queue/deferred_buffers.h"

namespace fusecomm {

void OperationQueue::Connect(Backend& backend) {
  pending_.backend = &backend;
  matcher_.Connect(channel());
}

void OperationQueue::Admit(Operation& operation) {
  shared_.pending.store(shared_.pending.load(std::memory_order_relaxed) + 1,
                        std::memory_order_relaxed);
  if (operation.on_stream) ++shared_.pending_on_streams;
  const bool on_links = operation.call == nullptr && channel() != nullptr;
  (on_links ? pending_.on_links : pending_.in_order).Append(operation);
  if (on_links && shared_.health.ok()) matcher_.Post(operation);
  // Last, since a peer may be waiting for the message.
  if (operation.stands_for == nullptr) shared_.monitor.Started(operation);
}

[[gnu::flatten]] bool OperationQueue::RunSmall(Operation& operation, int polls) {
  SmallCollectives* const small = backend().parts().small;
  if (small == nullptr || operation.options->prerequisite != nullptr ||
      !small->BeginSmall(operation))
    return false;
  Admit(operation);  // Only now, so that the bookkeeping overlaps the peers' reading.
  try {
    running_ = small->FinishSmall(operation, polls);
  } catch (const std::bad_alloc&) {
    shared_.health.Fail(Exhausted("out of memory"));
    return true;
  }
  front_is_running_ = !running_.done();
  if (!front_is_running_) {
    channel()->NoteFinished(operation.sequence);
    Finish(pending_.in_order, operation, absl::OkStatus());
    channel()->Notify();
  }
  return true;
}

void OperationQueue::Finish(OperationList& list, Operation& operation, const absl::Status& status) {
  list.Remove(operation);
  shared_.pending.store(shared_.pending.load(std::memory_order_relaxed) - 1,
                        std::memory_order_relaxed);
  if (operation.on_stream) --shared_.pending_on_streams;
  if (operation.stands_for == nullptr) [[likely]] {
    shared_.monitor.Ended(operation, status.ok() || absl::IsCancelled(status));
  } else if (status.ok()) {
    shared_.health.Fail(static_cast<Comparison&>(operation).Conclude());
  }
  shared_.engine.Finish(operation, status);
}

bool OperationQueue::Progress(bool hold) {
  bool worked = !hold && StepInOrder();
  if (channel() == nullptr) return worked;
  const bool messages = !pending_.on_links.empty();
  if (!worked || messages) worked |= channel()->Progress(messages);
  for (Operation* batch : matcher_.finished()) {
    Finish(pending_.on_links, *batch, absl::OkStatus());
    worked = true;
  }
  matcher_.finished().clear();
  channel()->Notify();
  return worked;
}

bool OperationQueue::StepInOrder() {
  Operation* const operation = pending_.in_order.front();
  // Polling a stream while a thread is adding to it would only delay that.
  if (operation == nullptr || pending_.in_order.back()->enqueueing) return false;
  // A task that has run out of memory looks done, and must not be taken for a success.
  const bool begun = std::exchange(front_is_running_, false);
  if (!begun) {
    running_ = operation->options->prerequisite == nullptr ? backend().Run(*operation)
                                                           : RunAfterPrerequisite(*operation);
  }
  const bool worked = running_.Step();
  front_is_running_ = !running_.done();
  if (front_is_running_) return worked;
  running_ = {};
  if (channel() != nullptr) channel()->NoteFinished(operation->sequence);
  Finish(pending_.in_order, *operation, absl::OkStatus());
  return true;
}

Task OperationQueue::RunAfterPrerequisite(const Operation& operation) {
  const Request* const prerequisite = operation.options->prerequisite.get();
  co_await Until([prerequisite] { return prerequisite->finished(); });
  if (!prerequisite->status().ok()) co_await shared_.health.Halt(prerequisite->status());
  co_await backend().Run(operation);
}

bool OperationQueue::Cancel(Operation& batch) {
  if (!matcher_.Withdraw(batch)) return false;
  Finish(pending_.on_links, batch,
         Error(absl::StatusCode::kCancelled, Describe(batch), " was cancelled"));
  return true;
}

void OperationQueue::Clear(const absl::Status& failure) {
  running_ = {};
  matcher_.Clear();
  for (OperationList* list : {&pending_.in_order, &pending_.on_links}) {
    while (!list->empty()) Finish(*list, *list->front(), failure);
  }
}

bool OperationQueue::Uses(std::span<const std::byte> memory) const {
  const auto inside = [&](const void* data) { return IsInside(data, memory); };
  const auto copies = [&](const CopyList* list) {
    return list != nullptr && std::ranges::any_of(list->entries, [&](const CopyList::Entry& each) {
             return inside(each.from) || inside(each.to);
           });
  };
  for (const OperationList* list : {&pending_.in_order, &pending_.on_links}) {
    for (const Operation* next = list->front(); next != nullptr; next = next->next) {
      if (next->call != nullptr && (inside(next->call->in) || inside(next->call->out))) return true;
      if (copies(next->options->before) || copies(next->options->after)) return true;
      for (const Operation::Transfer& transfer : next->transfers) {
        if (inside(transfer.message.data)) return true;
      }
    }
  }
  return false;
}

}  // namespace fusecomm
