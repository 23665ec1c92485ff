#include "comm/backend/hierarchical/backend.h"

#include "comm/backend/hierarchical/collectives.h"
#include "comm/backend/hierarchical/control_messages.h"
#include "comm/os/descriptor.h"

namespace fusecomm::hierarchical {
namespace {

class NetworkBackend final : public Backend {
 public:
  NetworkBackend(int rank, Topology topology, shm::Host& local, std::unique_ptr<ucx::Worker> worker,
                 LinkListener& listener, Health& health)
      : worker_(std::move(worker)),
        local_peers_(local.local_peers),
        hierarchy_{rank, std::move(topology), local, *worker_, health},
        collectives_(hierarchy_),
        control_(*worker_, hierarchy_.size(), listener, health) {}

  // Transfers point into the other members.
  ~NetworkBackend() override { worker_->Close(); }

  const char* name() const override { return hierarchy_.topology.flat() ? "ucx" : "shm+ucx"; }
  int connections() const override {
    int count = 0;
    for (int peer = 0; peer < hierarchy_.size(); ++peer)
      count += worker_->IsConnected(peer) ? 1 : 0;
    return count;
  }

  Task Run(const Call& call, uint64_t sequence) override {
    control_.NoteStarted(sequence);
    return collectives_.Run(call, sequence);
  }
  void Finished(uint64_t sequence) override {
    local_peers_.NoteFinished(sequence);
    control_.NoteFinished(sequence);
  }

  bool Awaits(int peer) const override {
    return hierarchy_.IsLocal(peer)
               ? hierarchy_.local.group.Awaits(hierarchy_.topology.LocalRankOf(peer))
               : worker_->CollectiveNeeds(peer);
  }

  Link& LinkTo(int peer) override {
    return hierarchy_.IsLocal(peer) ? static_cast<Link&>(hierarchy_.local.pipes) : control_;
  }
  void Watch(int peer) override {
    if (!hierarchy_.IsLocal(peer)) control_.Watch(peer);
  }

  bool Progress(bool messages) override {
    if (worker_->closed()) return false;
    bool worked = worker_->Progress();
    worked |= control_.Progress();
    worked |= messages && hierarchy_.local.pipes.Progress();
    return worked;
  }
  void Settle() override { local_peers_.Settle(); }

  void CheckHealth(uint64_t started, const Call* running, uint64_t sequence) override {
    constexpr int kMostTurns = 256;
    control_.NoteStarted(started);
    for (int turn = 0; turn < kMostTurns && Progress(false); ++turn) {
    }
    hierarchy_.local.CheckHealth(started, running, sequence);
    if (running == nullptr) return;
    for (int peer = 0; peer < hierarchy_.size(); ++peer) {
      if (!worker_->CollectiveNeeds(peer)) continue;
      if (const Departure departure = control_.DepartureOf(peer); departure != Departure::kNone) {
        // A connection that this rank could not open looks like one that the peer broke.
        hierarchy_.health.Fail(
            WithContext(absl::StrCat("rank ", hierarchy_.rank), CheckSpareDescriptors(2)));
        return hierarchy_.health.Fail(
            PeerLost(Describe(*running, sequence), ": ", DescribeDeparture(peer, departure)));
      }
    }
  }
  Departure DepartureOf(int peer) const override {
    return hierarchy_.IsLocal(peer)
               ? local_peers_.DepartureOf(hierarchy_.topology.LocalRankOf(peer))
               : control_.DepartureOf(peer);
  }

  void PingAll() override {
    local_peers_.PingAll();
    for (int peer = 0; peer < hierarchy_.size(); ++peer) {
      if (!hierarchy_.IsLocal(peer)) control_.Ping(peer);
    }
  }
  PeerStatus StatusOf(int peer) const override {
    return hierarchy_.IsLocal(peer) ? local_peers_.StatusOf(hierarchy_.topology.LocalRankOf(peer))
                                    : control_.StatusOf(peer);
  }

  Task Leave(absl::Status reason) override {
    local_peers_.Leave(reason);
    // A flood follows the connections of collectives, and before the first it must make its own.
    if (!reason.ok() && !control_.AnyFinished()) {
      for (int step = 1; step < hierarchy_.size(); step *= 2)
        Watch((hierarchy_.rank + step) % hierarchy_.size());
    }
    return control_.Leave(std::move(reason));
  }

  bool PrepareToSleep(std::vector<pollfd>& descriptors) override {
    local_peers_.PrepareToSleep(descriptors);
    if (worker_->closed()) return true;
    descriptors.push_back({.fd = worker_->event_fd(), .events = POLLIN});
    return worker_->Arm();
  }
  void Awaken() override { local_peers_.Awaken(); }

 private:
  std::unique_ptr<ucx::Worker> worker_;
  shm::LocalPeers& local_peers_;
  Hierarchy hierarchy_;
  Collectives collectives_;
  ControlMessages control_;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(int rank, Topology topology, shm::Host& local,
                                     std::unique_ptr<ucx::Worker> worker, LinkListener& listener,
                                     Health& health) {
  return std::make_unique<NetworkBackend>(rank, std::move(topology), local, std::move(worker),
                                          listener, health);
}

}  // namespace fusecomm::hierarchical
