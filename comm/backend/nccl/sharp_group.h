// A NCCL communicator that has asked for SHARP and is on trial. It is not yet the back end's, so
// nothing that goes wrong with it fails our communicator.
#pragma once

#include "comm/backend/nccl/init.h"
#include "comm/core/topology.h"
#include "sharp/probe.h"

namespace fusecomm::nccl {

class SharpGroup final : public sharp::Group {
 public:
  SharpGroup(ControlGroup& group, const Topology& topology, const Options& options)
      : group_(group), topology_(topology), options_(options) {}
  ~SharpGroup() { Discard(); }

  // Null if it has been discarded, or never started.
  std::shared_ptr<Session> TakeSession() { return std::move(session_); }

  bool has_failed() const override { return !options_.meanwhile().ok(); }
  absl::Status Start() override;
  absl::Status Run(std::vector<sharp::Probe> probes) override;
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view text) override {
    return GatherText(group_, text);
  }
  void Discard() override;
  sharp::GroupInfo info() const override;
  sharp::Evidence& evidence() override { return session_->evidence(); }

 private:
  ControlGroup& group_;
  const Topology& topology_;
  const Options& options_;
  std::shared_ptr<Session> session_;
  sharp::Refusal refusal_ = sharp::Refusal::kNone;
};

}  // namespace fusecomm::nccl
