#include "comm/backend/shm/backend.h"

namespace fusecomm::shm {
namespace {

class SharedMemoryBackend final : public Backend {
 public:
  explicit SharedMemoryBackend(Host& host) : host_(host) {}

  const char* name() const override { return "shm"; }
  int connections() const override { return 0; }

  Task Run(const Call& call, uint64_t sequence) override {
    return host_.collectives.Run(call, sequence);
  }
  void Finished(uint64_t sequence) override { host_.local_peers.NoteFinished(sequence); }

  bool Awaits(int peer) const override { return host_.group.Awaits(peer); }
  Link& LinkTo(int /*peer*/) override { return host_.pipes; }
  void Watch(int /*peer*/) override {}

  bool Progress(bool messages) override { return messages && host_.pipes.Progress(); }
  void Settle() override { host_.local_peers.Settle(); }

  void CheckHealth(uint64_t started, const Call* running, uint64_t sequence) override {
    host_.CheckHealth(started, running, sequence);
  }
  Departure DepartureOf(int peer) const override { return host_.local_peers.DepartureOf(peer); }

  void PingAll() override { host_.local_peers.PingAll(); }
  PeerStatus StatusOf(int peer) const override { return host_.local_peers.StatusOf(peer); }

  Task Leave(absl::Status reason) override {
    host_.local_peers.Leave(reason);
    return {};
  }

  bool PrepareToSleep(std::vector<pollfd>& descriptors) override {
    host_.local_peers.PrepareToSleep(descriptors);
    return true;
  }
  void Awaken() override { host_.local_peers.Awaken(); }

 private:
  Host& host_;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(Host& host) {
  return std::make_unique<SharedMemoryBackend>(host);
}

}  // namespace fusecomm::shm
