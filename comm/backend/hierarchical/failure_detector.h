// Watches the ranks of this host through shared memory, and the others through their connections.
#pragma once

#include "comm/backend/hierarchical/control_messages.h"
#include "comm/backend/hierarchical/hierarchy.h"

namespace fusecomm::hierarchical {

class Detector final : public FailureDetector {
 public:
  Detector(Hierarchy& hierarchy, ControlMessages& remote)
      : hierarchy_(hierarchy), local_(hierarchy.local.local_peers), remote_(remote) {}

  void CheckHealth(uint64_t started) override {
    local_.CheckHealth(started);
    remote_.NoteStarted(started);
    for (int peer = 0; peer < hierarchy_.size(); ++peer) {
      // A connection that this rank could not open looks like one that the peer broke.
      if (hierarchy_.transport.CollectiveNeeds(peer) && hierarchy_.transport.LostAt(peer))
        return hierarchy_.health.Fail(CheckOwnResources());
    }
  }
  absl::Status CheckOwnResources() const override {
    return WithContext(absl::StrCat("rank ", hierarchy_.rank),
                       hierarchy_.transport.CheckOwnResources());
  }

  void Watch(int peer) override {
    if (!hierarchy_.IsLocal(peer)) hierarchy_.transport.Connect(peer);
  }
  Departure DepartureOf(int peer) const override {
    return hierarchy_.IsLocal(peer) ? local_.DepartureOf(hierarchy_.topology.LocalRankOf(peer))
                                    : remote_.DepartureOf(peer);
  }
  std::string ConnectionFaultOf(int peer) const override {
    return hierarchy_.transport.FaultOf(peer);
  }

  void PingAll() override {
    local_.PingAll();
    for (int peer = 0; peer < hierarchy_.size(); ++peer) {
      if (!hierarchy_.IsLocal(peer)) remote_.Ping(peer);
    }
  }
  PeerStatus StatusOf(int peer) const override {
    return hierarchy_.IsLocal(peer) ? local_.StatusOf(hierarchy_.topology.LocalRankOf(peer))
                                    : remote_.StatusOf(peer);
  }

 private:
  Hierarchy& hierarchy_;
  shm::LocalPeers& local_;
  ControlMessages& remote_;
};

}  // namespace fusecomm::hierarchical
