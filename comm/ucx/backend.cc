#include "comm/ucx/backend.h"

#include "comm/os/descriptor.h"
#include "comm/ucx/collectives.h"
#include "comm/ucx/notes.h"

namespace fusecomm::ucx {
namespace {

class NetworkBackend final : public Backend {
 public:
  NetworkBackend(int rank, Topology topology, shm::Host& local, std::unique_ptr<Worker> worker,
                 LinkListener& listener, Health& health)
      : worker_(std::move(worker)),
        neighbours_(local.neighbours),
        fabric_{rank, std::move(topology), local, *worker_, health},
        collectives_(fabric_),
        notes_(*worker_, fabric_.size(), listener, health) {}

  // Transfers point into the other members.
  ~NetworkBackend() override { worker_->Close(); }

  const char* name() const override { return fabric_.topology.flat() ? "ucx" : "shm+ucx"; }
  int connections() const override {
    int count = 0;
    for (int peer = 0; peer < fabric_.size(); ++peer) count += worker_->IsConnected(peer) ? 1 : 0;
    return count;
  }

  Task Run(const Call& call, uint64_t sequence) override {
    notes_.NoteStarted(sequence);
    return collectives_.Run(call, sequence);
  }
  void Finished(uint64_t sequence) override {
    neighbours_.NoteFinished(sequence);
    notes_.NoteFinished(sequence);
  }

  bool Awaits(int peer) const override {
    return fabric_.IsLocal(peer) ? fabric_.local.group.Awaits(fabric_.topology.LocalRankOf(peer))
                                 : worker_->CollectiveNeeds(peer);
  }

  Link& LinkTo(int peer) override {
    return fabric_.IsLocal(peer) ? static_cast<Link&>(fabric_.local.pipes) : notes_;
  }
  void Watch(int peer) override {
    if (!fabric_.IsLocal(peer)) notes_.Watch(peer);
  }

  bool Progress(bool messages) override {
    if (worker_->closed()) return false;
    bool worked = worker_->Progress();
    worked |= notes_.Progress();
    worked |= messages && fabric_.local.pipes.Progress();
    return worked;
  }
  void Settle() override { neighbours_.Settle(); }

  void Patrol(uint64_t started, const Call* running, uint64_t sequence) override {
    constexpr int kMostTurns = 256;
    notes_.NoteStarted(started);
    for (int turn = 0; turn < kMostTurns && Progress(false); ++turn) {
    }
    fabric_.local.Patrol(started, running, sequence);
    if (running == nullptr) return;
    for (int peer = 0; peer < fabric_.size(); ++peer) {
      if (!worker_->CollectiveNeeds(peer)) continue;
      if (const Departure departure = notes_.DepartureOf(peer); departure != Departure::kNone) {
        // A connection that this rank could not open looks like one that the peer broke.
        fabric_.health.Fail(
            WithContext(absl::StrCat("rank ", fabric_.rank), CheckSpareDescriptors(2)));
        return fabric_.health.Fail(
            PeerLost(Describe(*running, sequence), ": ", DescribeDeparture(peer, departure)));
      }
    }
  }
  Departure DepartureOf(int peer) const override {
    return fabric_.IsLocal(peer) ? neighbours_.DepartureOf(fabric_.topology.LocalRankOf(peer))
                                 : notes_.DepartureOf(peer);
  }

  void StartRollCall() override {
    neighbours_.StartRollCall();
    for (int peer = 0; peer < fabric_.size(); ++peer) {
      if (!fabric_.IsLocal(peer)) notes_.AskForPresence(peer);
    }
  }
  Presence PresenceOf(int peer) const override {
    return fabric_.IsLocal(peer) ? neighbours_.PresenceOf(fabric_.topology.LocalRankOf(peer))
                                 : notes_.PresenceOf(peer);
  }

  Task Leave(absl::Status reason) override {
    neighbours_.Leave(reason);
    // A flood follows the connections of collectives, and before the first it must make its own.
    if (!reason.ok() && !notes_.AnyFinished()) {
      for (int step = 1; step < fabric_.size(); step *= 2)
        Watch((fabric_.rank + step) % fabric_.size());
    }
    return notes_.Leave(std::move(reason));
  }

  bool PrepareToSleep(std::vector<pollfd>& descriptors) override {
    neighbours_.PrepareToSleep(descriptors);
    if (worker_->closed()) return true;
    descriptors.push_back({.fd = worker_->event_fd(), .events = POLLIN});
    return worker_->Arm();
  }
  void Awaken() override { neighbours_.Awaken(); }

 private:
  std::unique_ptr<Worker> worker_;
  shm::Neighbours& neighbours_;
  Fabric fabric_;
  Collectives collectives_;
  Notes notes_;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(int rank, Topology topology, shm::Host& local,
                                     std::unique_ptr<Worker> worker, LinkListener& listener,
                                     Health& health) {
  return std::make_unique<NetworkBackend>(rank, std::move(topology), local, std::move(worker),
                                          listener, health);
}

}  // namespace fusecomm::ucx
