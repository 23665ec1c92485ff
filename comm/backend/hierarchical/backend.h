// The back end for ranks on several hosts: shared memory inside a host, a transport between them.
#pragma once

#include <memory>

#include "comm/backend/hierarchical/collectives.h"
#include "comm/backend/hierarchical/failure_detector.h"
#include "comm/backend/shm/backend.h"

namespace fusecomm::hierarchical {

class HierarchicalBackend final : public shm::SharedMemoryBackend, public OtherHosts {
 public:
  HierarchicalBackend(int rank, Topology topology, shm::Host& local,
                      std::shared_ptr<Transport> transport, LinkListener& listener, Health& health)
      : SharedMemoryBackend(local, [this](auto memory) { return transport_->Register(memory); }),
        transport_(std::move(transport)),
        hierarchy_{rank, std::move(topology), local, *transport_, health},
        collectives_(hierarchy_),
        control_(*transport_, hierarchy_.size(), listener, health),
        detector_(hierarchy_, control_) {
    parts_.small = nullptr;
    parts_.other_hosts = this;
  }
  // Transfers point into the other members.
  ~HierarchicalBackend() override { transport_->Close(); }

  FailureDetector& detector() { return detector_; }

  const Hierarchy& hierarchy() const { return hierarchy_; }
  const ControlMessages& control() const { return control_; }
  // This rank will vote on a successor, so that its leaving is not its end.
  void NoteRegrouping() { control_.NoteRegrouping(); }

  const char* name() const override;
  int connections() const override;
  uint64_t sent_bytes() const override { return transport_->sent_bytes(); }
  void NoteFinished(uint64_t sequence) override;
  bool Awaits(int peer) const override;
  Duration LagBehind(int peer, Departure departure, const Operation& running) const override;
  Link& LinkTo(int peer) override {
    return hierarchy_.IsLocal(peer) ? SharedMemoryBackend::LinkTo(peer) : control_;
  }
  void SendStatusMessage(const StatusMessage& message) override { control_.SendStatus(message); }
  std::vector<StatusMessage> TakeStatusMessages() override { return control_.TakeStatuses(); }
  bool Progress(bool messages) override;
  Task Leave(absl::Status reason, const OperationList& pending) override;
  Time PrepareToSleep(std::vector<pollfd>& descriptors) override;

 private:
  Task RunCollective(const Call& call, uint64_t sequence) override;

  std::shared_ptr<Transport> transport_;
  Hierarchy hierarchy_;
  Collectives collectives_;
  ControlMessages control_;
  Detector detector_;
};

}  // namespace fusecomm::hierarchical
