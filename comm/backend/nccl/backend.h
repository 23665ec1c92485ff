// The back end for device memory. It starts NCCL when it is first needed.
#pragma once

#include <atomic>

#include "comm/backend/backend.h"
#include "comm/backend/nccl/enqueuer.h"
#include "comm/backend/nccl/init.h"
#include "comm/backend/nccl/tracker.h"
#include "comm/core/topology.h"
#include "comm/progress/engine.h"
#include "sharp/policy.h"

namespace fusecomm::nccl {

class NcclBackend final : public Backend, public Allocator, public StreamLauncher {
 public:
  NcclBackend(ControlGroup& group, const Topology& topology, Engine& engine, Health& health,
              Options options)
      : group_(group),
        topology_(topology),
        engine_(engine),
        health_(health),
        options_(std::move(options)) {
    parts_ = {.allocator = this, .launcher = this};
  }

  // Collective, before any other use.
  absl::Status RequestSharp(sharp::Mode mode, sharp::Use use);
  sharp::Report sharp() const;
  // Once it has left. Needs the engine's lock.
  void LowerFailureFlag() {
    if (open_) started_->tracker.LowerFailureFlag();
  }

  const char* name() const override { return "nccl"; }
  absl::Status Open(int ordinal) override;
  Memory* memory() const override { return open_ ? &started_->session->gpu() : nullptr; }
  absl::StatusOr<std::unique_ptr<Allocation>> Allocate(ControlGroup& group, size_t bytes) override;
  absl::Status Prepare(Operation& operation) override;
  absl::Status Enqueue(const std::shared_ptr<Operation>& operation) override;

  Allocations& allocations() override { return allocations_; }
  Task Run(const Operation& operation) override { return started_->tracker.Follow(operation); }
  Operation* RunningReplay() override {
    return open_ ? started_->tracker.RunningReplay() : nullptr;
  }
  bool Awaits(int /*peer*/) const override { return started_->tracker.has_error(); }
  void NoteFailure(const absl::Status& failure) override {
    if (open_) started_->tracker.NoteFailure(failure);
  }
  Duration LagBehind(int peer, Departure departure, const Operation& running) const override;
  Task Leave(absl::Status reason, const OperationList& pending) override {
    return open_ && !reason.ok() ? started_->tracker.Abort(pending) : Task();
  }
  Time PrepareToSleep(std::vector<pollfd>& /*descriptors*/) override {
    return open_ ? started_->tracker.NextPoll() : Time::max();
  }

 private:
  struct Started {
    ~Started() { session->Close(); }

    std::shared_ptr<Session> session;
    Enqueuer enqueuer;
    Tracker tracker;
  };

  void Adopt(const std::shared_ptr<Session>& session);

  ControlGroup& group_;
  const Topology& topology_;
  Engine& engine_;
  Health& health_;
  const Options options_;
  sharp::Verdict verdict_;

  Mutex opening_mutex_;
  std::atomic<bool> open_ = false;  // Publishes `started_`. Both change under the engine's lock.
  std::unique_ptr<Started> started_;
  Allocations allocations_;
};

}  // namespace fusecomm::nccl
