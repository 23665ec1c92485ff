#include "comm/monitor/watchdog.h"

#include <algorithm>

#include "comm/core/text.h"
#include "comm/monitor/blame.h"

namespace fusecomm {
namespace {

using std::chrono::milliseconds;

// A ping starts this long before a deadline, so that the answers are in when it passes.
constexpr milliseconds kPingTime(400);
// A GPU may be this far behind a peer that has finished, and then ended or destroyed the
// communicator.
constexpr milliseconds kDeviceLagAfterEnd(400);
constexpr milliseconds kDeviceLagAfterDestroy(10'000);
constexpr std::chrono::seconds kStallTime(60);

}  // namespace

absl::Status Watchdog::CheckHealth(Time now, const Pending& pending, Backend& backend) {
  for (const Operation* batch = pending.batches.front(); batch != nullptr; batch = batch->next) {
    FUSECOMM_RETURN_IF_ERROR(BlameDeparted(*batch, rank_, size_, backend));
  }
  for (const OperationList* list : pending.all()) {
    const Operation* front = list->front();
    if (front == nullptr || !front->deadline)
      continue;  // It was not there at the last health check.
    NoteWait(now, *front, backend);
    if (list != &pending.batches) FUSECOMM_RETURN_IF_ERROR(CheckDeparted(now, *front, backend));
  }
  last_check_ = now;
  return CheckDeadlines(now, pending, backend);
}

Duration Watchdog::TimeoutOf(const Operation& operation) const {
  return operation.options->timeout > Duration::zero() ? operation.options->timeout : timeout_;
}

void Watchdog::NoteWait(Time now, const Operation& waiting, const Backend& backend) {
  std::vector<int> awaited;
  for (int peer = 0; peer < size_ && waiting.call != nullptr && !waiting.on_device(); ++peer) {
    if (peer != rank_ && backend.Awaits(peer)) awaited.push_back(peer);
  }
  for (const Operation::Transfer& transfer : waiting.transfers) {
    const int peer = transfer.message.peer;
    if (!transfer.done && peer != kAnySource && std::ranges::count(awaited, peer) == 0)
      awaited.push_back(peer);
  }
  for (const int peer : awaited) recorder_.Waited(peer, now - last_check_);

  const Duration timeout = TimeoutOf(waiting);
  const Duration waited = now + timeout - waiting.deadline.value_or(now);
  if (waited < std::min<Duration>(kStallTime, timeout / 2) || warned_of_ >= waiting.serial) return;
  warned_of_ = waiting.serial;
  recorder_.Log(LogLevel::kWarning,
                absl::StrCat(Describe(waiting), " has waited ", ToSeconds(waited), " s",
                             awaited.empty() ? "" : " for ", NameRanks(awaited)));
}

// A rank that has gone may have finished the operation first. It has not, if another rank has yet
// to start it; nor, on a GPU, if the operation outlasts it by long.
absl::Status Watchdog::CheckDeparted(Time now, const Operation& operation, Backend& backend) {
  // NCCL's connections tell nothing of a death, so the host back end's do, around a ring.
  if (operation.on_device()) backend.Watch((rank_ + 1) % size_);
  int gone = -1;
  for (int peer = 0; peer < size_; ++peer) {
    const auto is_peer = [peer](const Operation::Transfer& transfer) {
      return transfer.message.peer == peer;
    };
    if (operation.call == nullptr) {
      if (std::ranges::none_of(operation.transfers, is_peer)) continue;
      backend.Watch(peer);
    }
    const Departure departure = backend.DepartureOf(peer);
    if (departure == Departure::kVanished || (departure == Departure::kClosed && gone < 0))
      gone = peer;
  }
  if (gone < 0) return absl::OkStatus();

  Suspicion& suspicion = operation.on_device() ? on_device_ : on_host_;
  if (suspicion.serial != operation.serial) {
    suspicion = {operation.serial, now};
    if (operation.call != nullptr) backend.PingAll();
  }
  const Departure departure = backend.DepartureOf(gone);
  bool needed = operation.on_device() &&
                now > suspicion.since + (departure == Departure::kClosed ? kDeviceLagAfterDestroy
                                                                         : kDeviceLagAfterEnd);
  for (int peer = 0; peer < size_ && operation.call != nullptr; ++peer) {
    const PeerStatus status = backend.StatusOf(peer);
    needed |= peer != rank_ && status.responsive && status.started < operation.sequence;
  }
  return needed ? PeerLost(Describe(operation), ": ", DescribeDeparture(gone, departure))
                : absl::OkStatus();
}

absl::Status Watchdog::CheckDeadlines(Time now, const Pending& pending, Backend& backend) {
  const Operation* most_urgent = nullptr;
  Time earliest = Time::max();
  for (const OperationList* list : pending.all()) {
    for (Operation* operation = list->front(); operation != nullptr; operation = operation->next) {
      const Time deadline = operation->deadline.value_or(now + TimeoutOf(*operation));
      operation->deadline = deadline;
      const bool waiting = list != &pending.batches || operation->unfinished_transfers > 0;
      if (waiting && deadline < earliest) {
        earliest = deadline;
        most_urgent = operation;
      }
    }
  }
  if (most_urgent == nullptr || now + kPingTime < earliest) {
    pinged_at_.reset();
  } else if (!pinged_at_) {
    pinged_at_ = now;
    backend.PingAll();
  } else if (now >= std::max(earliest, *pinged_at_ + kPingTime)) {
    // What has not begun is held up by what has.
    const Operation* stuck =
        most_urgent->call != nullptr ? pending.collectives.front() : most_urgent;
    if (most_urgent->on_device()) stuck = pending.on_device.front();
    return BlameLate(*stuck, TimeoutOf(*most_urgent), rank_, size_, backend);
  }
  return absl::OkStatus();
}

}  // namespace fusecomm
