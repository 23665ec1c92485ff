#include "comm/backend/shm/local_peers.h"

namespace fusecomm::shm {

LocalPeers::LocalPeers(const Segment& segment, std::vector<int> ranks,
                       std::vector<std::shared_ptr<const ProcessHandles>> processes, Health& health)
    : segment_(segment),
      own_(segment.StateOf(segment.rank())),
      reporter_(segment.StateOf(0).reporter),
      health_(health),
      ranks_(std::move(ranks)),
      processes_(std::move(processes)),
      departures_(ranks_.size()),
      sleeps_ended_(ranks_.size()),
      heartbeats_at_ping_(ranks_.size()) {
  for (const auto& handles : processes_) {
    liveness_.push_back({.fd = handles->liveness.get(), .events = POLLIN});
  }
  liveness_[segment.rank()].fd = -1;
}

void LocalPeers::WakeSleepers() {
  has_news_ = false;
  // Pairs with the fence in PrepareToSleep: either we see that it sleeps, or the sleeper sees our
  // news.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (int peer = 0; peer < segment_.size(); ++peer) {
    const uint64_t sleeps = segment_.StateOf(peer).sleeps.Read();
    if (sleeps % 2 == 1 && sleeps != sleeps_ended_[peer] && peer != segment_.rank()) {
      sleeps_ended_[peer] = sleeps;
      processes_[peer]->Ring();
    }
  }
}

void LocalPeers::PrepareToSleep(std::vector<pollfd>& descriptors) {
  own_.sleeps.Raise(own_.sleeps.Read() | 1);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  descriptors.insert(descriptors.end(), liveness_.begin(), liveness_.end());
}

void LocalPeers::Awaken() { own_.sleeps.Raise(RoundUp(own_.sleeps.Read(), 2)); }

void LocalPeers::AdoptFailure() {
  const RankState& reporter = segment_.StateOf(static_cast<int>(reporter_.Read()) - 1);
  health_.Fail(
      {static_cast<absl::StatusCode>(reporter.failure_code), reporter.failure_message.data()});
}

void LocalPeers::FindDepartures() {
  poll(liveness_.data(), liveness_.size(), 0);
  for (int peer = 0; peer < segment_.size(); ++peer) {
    if (liveness_[peer].fd < 0) continue;
    const bool closed = segment_.StateOf(peer).closed.Read() != 0;
    if (!closed && liveness_[peer].revents == 0) continue;
    departures_[peer] = closed ? Departure::kClosed : Departure::kVanished;
    liveness_[peer].fd = -1;
  }
}

void LocalPeers::CheckHealth(uint64_t started) {
  own_.started.Raise(started);
  own_.heartbeat.Raise(own_.heartbeat.Read() + 1);
  FindDepartures();
  Notify();  // A rank that left because of a failure has reported it first, and is not to blame.
}

Deaths LocalPeers::Ended() const {
  Deaths ended;
  for (int peer = 0; peer < segment_.size(); ++peer) {
    const RankState& state = segment_.StateOf(peer);
    if (state.destroyed.Read() != 0 ||
        WaitUntilReady(processes_[peer]->liveness.get(), POLLIN, Time()))
      ended[ranks_[peer]] = state.last_vote.Read();
  }
  return ended;
}

void LocalPeers::PingAll() {
  for (int peer = 0; peer < segment_.size(); ++peer) {
    heartbeats_at_ping_[peer] = segment_.StateOf(peer).heartbeat.Read();
  }
}

PeerStatus LocalPeers::StatusOf(int peer) const {
  const RankState& state = segment_.StateOf(peer);
  return {.responsive = state.heartbeat.Read() != heartbeats_at_ping_[peer],
          .started = std::max(state.started.Read(), state.finished.Read()),
          .finished = state.finished.Read()};
}

void LocalPeers::Leave(const absl::Status& reason) {
  if (!reason.ok()) {
    own_.failure_code = static_cast<int32_t>(reason.code());
    reason.message().copy(own_.failure_message.data(), own_.failure_message.size() - 1);
    uint64_t nobody = 0;
    // Releases the message to the acquiring read in Notify.
    reporter_.value.compare_exchange_strong(nobody, segment_.rank() + 1, std::memory_order_release,
                                            std::memory_order_relaxed);
  }
  own_.closed.Raise(1);
  WakeSleepers();
}

}  // namespace fusecomm::shm
