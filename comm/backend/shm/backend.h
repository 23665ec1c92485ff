// The back end for ranks that all share one host, and the base of that for several.
#pragma once

#include "comm/backend/backend.h"
#include "comm/backend/shm/host.h"
#include "comm/memory/host/memory.h"

namespace fusecomm::shm {

// Peers are given by local rank.
class SharedMemoryBackend : public Backend {
 public:
  explicit SharedMemoryBackend(Host& host)
      : Backend({.has_links = true, .compares_calls = true, .on_stream = false}), host_(host) {}

  const char* name() const override { return "shm"; }
  Memory* memory() const final { return &HostMemory(); }
  absl::StatusOr<std::unique_ptr<Allocation>> Allocate(ControlGroup& group, size_t bytes) final;
  absl::StatusOr<std::shared_ptr<std::byte>> AllocateLocally(size_t bytes) final;
  absl::StatusOr<std::shared_ptr<std::byte>> AllocateForHost(ControlGroup& group,
                                                             size_t bytes) final;
  Allocations& allocations() final { return host_.arena.allocations(); }

  Task Run(const Operation& operation) final;
  bool BeginSmall(const Operation& operation) override;
  Task FinishSmall(const Operation& operation, int polls) final;
  void Finished(uint64_t sequence) override { host_.local_peers.NoteFinished(sequence); }
  bool Awaits(int peer) const override { return host_.group.Awaits(peer); }
  Duration LagBehind(int peer, Departure /*departure*/, const Operation& running) const override {
    return host_.local_peers.HasFinished(peer, running.sequence) ? Duration::max() : Duration();
  }

  Link* LinkTo(int /*peer*/) override { return &host_.pipes; }
  bool Progress(bool messages) override { return messages && host_.pipes.Progress(); }
  void Settle() final { host_.local_peers.Settle(); }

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
  // As Transport::Register().
  virtual std::shared_ptr<void> Register(std::span<std::byte> /*memory*/) { return nullptr; }
  Task RunBetweenCopies(const Operation& operation);

  Host& host_;
};

}  // namespace fusecomm::shm
