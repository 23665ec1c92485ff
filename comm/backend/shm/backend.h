// The back end for ranks that all share one host, and the base of that for several.
#pragma once

#include "comm/backend/backend.h"
#include "comm/backend/shm/allocator.h"

namespace fusecomm::shm {

// Peers are given by local rank.
class SharedMemoryBackend : public Backend, public ControlChannel, public SmallCollectives {
 public:
  explicit SharedMemoryBackend(
      Host& host, SharedAllocator::Register with_network = [](auto /*memory*/) { return nullptr; })
      : host_(host), allocator_(host, std::move(with_network)) {
    parts_ = {.allocator = &allocator_, .channel = this, .small = this};
  }

  const char* name() const override { return "shm"; }
  Task Run(const Operation& operation) final;
  bool BeginSmall(const Operation& operation) final;
  Task FinishSmall(const Operation& operation, int polls) final;
  bool Awaits(int peer) const override { return host_.group.Awaits(peer); }
  Duration LagBehind(int peer, Departure /*departure*/, const Operation& running) const override {
    return host_.local_peers.HasFinished(peer, running.sequence) ? Duration::max() : Duration();
  }

  Link& LinkTo(int /*peer*/) override { return host_.pipes; }
  void NoteFinished(uint64_t sequence) override { host_.local_peers.NoteFinished(sequence); }
  bool Progress(bool messages) override { return messages && host_.pipes.Progress(); }
  void Notify() final { host_.local_peers.Notify(); }

  Task Leave(absl::Status reason, const OperationList& /*pending*/) override {
    host_.local_peers.Leave(reason);
    return {};
  }

  Time PrepareToSleep(std::vector<pollfd>& descriptors) override {
    host_.local_peers.PrepareToSleep(descriptors);
    return Time::max();
  }
  void Awaken() final { host_.local_peers.Awaken(); }

 private:
  virtual Task RunCollective(const Call& call, uint64_t sequence) {
    return host_.collectives.Run(call, sequence);
  }
  Task RunBetweenCopies(const Operation& operation);

  Host& host_;
  SharedAllocator allocator_;
};

}  // namespace fusecomm::shm
