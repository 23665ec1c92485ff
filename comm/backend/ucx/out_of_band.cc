#include "comm/backend/ucx/out_of_band.h"

#include <map>
#include <thread>

namespace fusecomm::ucx {
namespace {

class WorkerChannel final : public OutOfBandChannel {
 public:
  WorkerChannel(std::unique_ptr<Worker> worker, int rank, int size)
      : worker_(std::move(worker)), rank_(rank), size_(size) {}

  absl::Status Broadcast(std::string_view text) override {
    arrived_.emplace_back(text);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_)
        worker_->SendJoined(peer, kControlChannel, std::as_bytes(std::span(text)), {}, nullptr);
    }
    return absl::OkStatus();
  }

  std::vector<std::string> Collect() override {
    while (worker_->Progress()) {
    }
    while (const std::optional<Worker::ControlMessage> message = worker_->NextControlMessage()) {
      arrived_.emplace_back(reinterpret_cast<const char*>(message->bytes.data()),
                            message->bytes.size());
    }
    return std::exchange(arrived_, {});
  }

  bool IsGone(int rank) const override {
    constexpr std::chrono::milliseconds kTimeBetweenProbes(200);
    const Connection& connection = worker_->ConnectionTo(rank);
    Probe& probe = probes_[rank];
    if (!probe.is_dead && connection.lost_at() && Now() >= probe.next)
      probe = {connection.IsDead(), Now() + kTimeBetweenProbes};
    return probe.is_dead;
  }

  // A flush needs an answer, which a peer that is done no longer gives; so it gets only a moment.
  void Deliver(const std::vector<int>& ranks) override {
    for (const int peer : ranks) worker_->Flush(peer, flushes_);
    for (const Time until = Now() + std::chrono::milliseconds(200);
         flushes_.count > 0 && Now() < until;) {
      if (!worker_->Progress()) std::this_thread::yield();
    }
  }

 private:
  struct Probe {
    bool is_dead = false;
    Time next;
  };

  mutable std::map<int, Probe> probes_;
  Outstanding flushes_;  // Outlives the worker.
  std::unique_ptr<Worker> worker_;
  int rank_;
  int size_;
  std::vector<std::string> arrived_;
};

}  // namespace

std::unique_ptr<OutOfBandChannel> MakeOutOfBandChannel(std::unique_ptr<Worker> spare, int rank,
                                                       int size) {
  return std::make_unique<WorkerChannel>(std::move(spare), rank, size);
}

}  // namespace fusecomm::ucx
