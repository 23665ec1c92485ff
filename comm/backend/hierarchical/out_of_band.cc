#include "comm/backend/hierarchical/out_of_band.h"

#include "comm/os/deadline.h"

namespace fusecomm::hierarchical {
namespace {

class NetworkChannel final : public OutOfBandChannel {
 public:
  NetworkChannel(std::unique_ptr<tcp::TcpTransport> transport, shm::LocalPeers& siblings,
                 Enlisted& enlisted, const HierarchicalBackend& old)
      : transport_(std::move(transport)), siblings_(siblings), enlisted_(enlisted), old_(old) {}

  absl::Status Broadcast(std::string_view text) override {
    arrived_.emplace_back(text);
    for (int peer = 0; peer < old_.hierarchy().size(); ++peer) {
      if (peer != old_.hierarchy().rank)
        transport_->SendJoined(peer, kControlChannel, std::as_bytes(std::span(text)), {}, nullptr);
    }
    return absl::OkStatus();
  }

  std::vector<std::string> Collect() override {
    while (transport_->Progress()) {
    }
    while (const std::optional<Transport::ControlMessage> message =
               transport_->NextControlMessage()) {
      arrived_.emplace_back(reinterpret_cast<const char*>(message->bytes.data()),
                            message->bytes.size());
    }
    return std::exchange(arrived_, {});
  }

  void Deliver(const std::vector<int>& ranks) override {
    for (const int peer : ranks) transport_->Flush(peer, flushes_);
    for (Deadline deadline(std::chrono::seconds(2)); flushes_.count > 0 && !deadline.passed();) {
      if (!transport_->Progress()) deadline.Sleep(std::chrono::microseconds(200));
    }
  }

  Reach ReachOf(int rank) const override {
    if (transport_->LostAt(rank)) return Reach::kCutOff;
    if (rank == old_.hierarchy().rank || transport_->HasAnswered(rank)) return Reach::kReached;
    return old_.control().WasCutOff(rank) ? Reach::kBroken : Reach::kSilent;
  }

  Deaths KnownDeaths() const override {
    Deaths deaths = siblings_.Ended();
    deaths.merge(transport_->inbox().deaths());
    for (int peer = 0; peer < old_.hierarchy().size(); ++peer) {
      if (old_.control().HasLeftForGood(peer)) deaths.emplace(peer, kNoVote);
    }
    return deaths;
  }

  absl::Status RecordVote(Vote vote) override {
    siblings_.RecordVote(vote);
    return enlisted_.RecordVote(vote);
  }

 private:
  Outstanding flushes_;  // Outlives the transport.
  std::unique_ptr<tcp::TcpTransport> transport_;
  shm::LocalPeers& siblings_;
  Enlisted& enlisted_;
  const HierarchicalBackend& old_;
  std::vector<std::string> arrived_;
};

}  // namespace

std::unique_ptr<OutOfBandChannel> MakeOutOfBandChannel(std::unique_ptr<tcp::TcpTransport> transport,
                                                       shm::LocalPeers& siblings,
                                                       Enlisted& enlisted,
                                                       HierarchicalBackend& old) {
  old.NoteRegrouping();
  return std::make_unique<NetworkChannel>(std::move(transport), siblings, enlisted, old);
}

}  // namespace fusecomm::hierarchical
