// Looks after the other ranks of this host: wakes them, notices their end, and shares failures.
#pragma once

#include <poll.h>

#include <memory>
#include <vector>

#include "comm/backend/failure_detector.h"
#include "comm/backend/shm/segment.h"
#include "comm/core/health.h"
#include "comm/membership/quorum.h"
#include "comm/os/process_handles.h"

namespace fusecomm::shm {

// Peers are given by local rank.
class LocalPeers final : public FailureDetector {
 public:
  LocalPeers(const Segment& segment, std::vector<int> ranks,
             std::vector<std::shared_ptr<const ProcessHandles>> processes, Health& health);
  ~LocalPeers() override { own_.destroyed.Raise(1); }

  // The communicator's numbers of the local ranks.
  const std::vector<int>& ranks() const { return ranks_; }

  // This rank has raised a flag that a sleeper may be waiting for.
  void NoteNews() { has_news_ = true; }
  void NoteFinished(uint64_t sequence) { own_.finished.Raise(sequence); }

  void Notify() {
    if (has_news_) WakeSleepers();
    if (reporter_.Read() != 0) [[unlikely]]
      AdoptFailure();
  }
  // After reading peers' buffers. A peer whose call has failed may have reused its own meanwhile.
  bool ReadsAreSound() {
    std::atomic_thread_fence(std::memory_order_acquire);
    if (reporter_.Read() == 0) return true;
    AdoptFailure();
    return false;
  }
  bool HasFinished(int peer, uint64_t sequence) const {
    return segment_.StateOf(peer).finished.Read() >= sequence;
  }

  void CheckHealth(uint64_t started) override;
  Departure DepartureOf(int peer) const override { return departures_[peer]; }
  // By the communicator's numbers: those whose process or communicator has, whatever they did
  // before.
  Deaths Ended() const;
  void RecordVote(Vote vote) { own_.last_vote.Raise(vote); }
  void PingAll() override;
  PeerStatus StatusOf(int peer) const override;

  void Leave(const absl::Status& reason);
  void PrepareToSleep(std::vector<pollfd>& descriptors);
  void Awaken();

 private:
  void WakeSleepers();
  void AdoptFailure();
  void FindDepartures();

  const Segment& segment_;
  RankState& own_;
  Flag& reporter_;
  Health& health_;
  std::vector<int> ranks_;
  std::vector<std::shared_ptr<const ProcessHandles>> processes_;
  std::vector<pollfd> liveness_;  // Negative for this rank and for those that have gone.
  std::vector<Departure> departures_;
  std::vector<uint64_t> sleeps_ended_;
  std::vector<uint64_t> heartbeats_at_ping_;
  bool has_news_ = false;
};

}  // namespace fusecomm::shm
