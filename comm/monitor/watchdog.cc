#include "comm/monitor/watchdog.h"

#include <algorithm>

#include "comm/core/text.h"
#include "comm/monitor/blame.h"

namespace fusecomm {
namespace {

using std::chrono::milliseconds;

// A ping starts this long before a deadline, so that the answers are in when it passes.
constexpr milliseconds kPingTime(400);
constexpr std::chrono::seconds kStallTime(60);
// Between the checks of a rank that runs and waits.
constexpr milliseconds kLongestGap(500);

}  // namespace

absl::Status Watchdog::CheckHealth(Time now, std::span<const Pending* const> all,
                                   FailureDetector& detector) {
  if (now - last_check_ > kLongestGap) [[unlikely]]
    Postpone(now - last_check_, all);
  for (const Pending* pending : all) {
    for (const Operation* batch = pending->on_links.front(); batch != nullptr;
         batch = batch->next) {
      FUSECOMM_RETURN_IF_ERROR(BlameDeparted(*batch, rank_, size_, detector));
    }
    NoteWait(now, pending->in_order.front(), *pending->backend);
    NoteWait(now, pending->on_links.front(), *pending->backend);
    StreamLauncher* const launcher = pending->backend->parts().launcher;
    for (Operation* running :
         {pending->in_order.front(), launcher != nullptr ? launcher->RunningReplay() : nullptr}) {
      if (running != nullptr)
        FUSECOMM_RETURN_IF_ERROR(CheckDeparted(now, *running, *pending->backend, detector));
    }
  }
  last_check_ = now;
  return CheckDeadlines(now, all, detector);
}

// Time in which this rank did not look says nothing of its peers, which may have been stopped too.
void Watchdog::Postpone(Duration gap, std::span<const Pending* const> all) {
  gap -= kLongestGap / 2;
  for (const Pending* pending : all) {
    for (const OperationList* list : {&pending->in_order, &pending->on_links}) {
      for (Operation* operation = list->front(); operation != nullptr;
           operation = operation->next) {
        for (std::optional<Time>* time : {&operation->deadline, &operation->outlasts_peer_since}) {
          if (*time) **time += gap;
        }
      }
    }
  }
  last_check_ += gap;
  pinged_at_.reset();
}

Duration Watchdog::TimeoutOf(const Operation& operation) const {
  return operation.options->timeout > Duration::zero() ? operation.options->timeout : timeout_;
}

void Watchdog::NoteWait(Time now, const Operation* waiting, const Backend& backend) {
  if (waiting == nullptr || !waiting->deadline) return;  // It was not there at the last check.
  std::vector<int> awaited;
  for (int peer = 0; peer < size_ && waiting->call != nullptr; ++peer) {
    if (peer != rank_ && backend.Awaits(peer)) awaited.push_back(peer);
  }
  for (const Operation::Transfer& transfer : waiting->transfers) {
    const int peer = transfer.message.peer;
    if (!transfer.done && peer != kAnySource && std::ranges::count(awaited, peer) == 0)
      awaited.push_back(peer);
  }
  for (const int peer : awaited) counters_.waited_for[peer] += now - last_check_;

  const Duration timeout = TimeoutOf(*waiting);
  const Duration waited = now + timeout - *waiting->deadline;
  if (waited < std::min<Duration>(kStallTime, timeout / 2) || warned_of_ >= waiting->serial) return;
  warned_of_ = waiting->serial;
  log_(LogLevel::kWarning, Describe(*waiting), " has waited ", ToSeconds(waited), " s",
       awaited.empty() ? "" : " for ", NameRanks(awaited));
}

// A rank that has gone may have finished the operation first. It has not, if the operation outlasts
// it by more than the back end allows, or if another rank has yet to start it.
absl::Status Watchdog::CheckDeparted(Time now, Operation& running, const Backend& backend,
                                     FailureDetector& detector) const {
  // Where the back end has no connections that tell of a death, those around a ring do.
  for (int peer = 0; peer < size_ && backend.parts().channel == nullptr; ++peer) {
    if (peer == (rank_ + 1) % size_ || backend.Awaits(peer)) detector.Watch(peer);
  }
  for (const Operation::Transfer& transfer : running.transfers)
    detector.Watch(transfer.message.peer);

  const auto lost = [&](int peer) {
    return PeerLost(Describe(running), ": ", ExplainDeparture(peer, detector));
  };
  std::optional<int> first_departed;
  for (const Departure departure : {Departure::kVanished, Departure::kClosed}) {
    for (int peer = 0; peer < size_; ++peer) {
      if (detector.DepartureOf(peer) != departure || !running.Involves(peer)) continue;
      if (now - running.outlasts_peer_since.value_or(now) >=
          backend.LagBehind(peer, departure, running))
        return lost(peer);
      first_departed = first_departed.value_or(peer);
    }
  }
  if (!first_departed) return absl::OkStatus();
  if (!running.outlasts_peer_since) {
    running.outlasts_peer_since = now;
    if (running.call != nullptr) detector.PingAll();
  }
  for (int peer = 0; peer < size_ && running.call != nullptr; ++peer) {
    const PeerStatus status = detector.StatusOf(peer);
    if (peer != rank_ && status.responsive && status.started < running.sequence)
      return lost(*first_departed);
  }
  return absl::OkStatus();
}

absl::Status Watchdog::CheckDeadlines(Time now, std::span<const Pending* const> all,
                                      FailureDetector& detector) {
  const Operation* most_urgent = nullptr;
  const Operation* stuck = nullptr;  // What has not begun is held up by what has.
  Time earliest = Time::max();
  for (const Pending* pending : all) {
    for (const OperationList* list : {&pending->in_order, &pending->on_links}) {
      const bool in_order = list == &pending->in_order;
      for (Operation* operation = list->front(); operation != nullptr;
           operation = operation->next) {
        operation->deadline = operation->deadline.value_or(now + TimeoutOf(*operation));
        if ((in_order || operation->unfinished_transfers > 0) && *operation->deadline < earliest) {
          earliest = *operation->deadline;
          most_urgent = operation;
          stuck = in_order ? list->front() : operation;
        }
      }
    }
  }
  if (most_urgent == nullptr || now + kPingTime < earliest) {
    pinged_at_.reset();
  } else if (!pinged_at_) {
    pinged_at_ = now;
    detector.PingAll();
  } else if (now >= std::max(earliest, *pinged_at_ + kPingTime)) {
    return BlameLate(*stuck, TimeoutOf(*most_urgent), rank_, size_, detector);
  }
  return absl::OkStatus();
}

}  // namespace fusecomm
