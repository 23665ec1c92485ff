#include "comm/backend/nccl/backend.h"

#include "comm/backend/nccl/registered_memory.h"

namespace fusecomm::nccl {

absl::Status NcclBackend::Start(const Options& options, bool collnet) {
  // Returns the earlier one, so that it ends after the lock is released.
  const auto install = [this](Started* started) {
    const Engine::Lock lock(engine_);
    std::unique_ptr<Started> earlier(started);
    started_.swap(earlier);
    open_ = started != nullptr;
    return earlier;
  };
  install(nullptr);
  FUSECOMM_ASSIGN_OR_RETURN(std::unique_ptr<Session> owned, StartSession(group_, options, collnet));
  Session& session = *owned;
  install(new Started{std::move(owned), {session, options.reproducible}, {session, health_}});
  return absl::OkStatus();
}

absl::Status NcclBackend::Open(int ordinal) {
  if (!open_) {
    const MutexLock lock(opening_mutex_);
    Options options = options_;
    if (ordinal >= 0) options.gpu = ordinal;
    if (!open_) return Start(options, /*collnet=*/false);
  }
  if (ordinal < 0 || ordinal == memory()->ordinal()) return absl::OkStatus();
  return Invalid("the communicator is on GPU ", memory()->ordinal(), ", not on GPU ", ordinal);
}

absl::StatusOr<std::unique_ptr<Allocation>> NcclBackend::Allocate(ControlGroup& group,
                                                                  size_t bytes) {
  absl::StatusOr<std::unique_ptr<Allocation>> allocation =
      AllocateRegistered(*started_->session, bytes);
  FUSECOMM_RETURN_IF_ERROR(ShareStatus(group, allocation.status()));
  return allocation;
}

absl::Status NcclBackend::Prepare(const Operation& operation) {
  FUSECOMM_RETURN_IF_ERROR(Enqueuer::Check(operation));
  FUSECOMM_RETURN_IF_ERROR(Open(-1));
  return started_->enqueuer.CheckStream(operation.options->location.stream);
}

// NCCL does not tell what it waits for, and a GPU may be this far behind a peer that has finished.
Duration NcclBackend::LagBehind(int /*peer*/, Departure departure,
                                const Operation& /*running*/) const {
  return std::chrono::milliseconds(departure == Departure::kClosed ? 10'000 : 400);
}

absl::Status NcclBackend::RequestSharp(sharp::Mode mode) {
  FUSECOMM_ASSIGN_OR_RETURN(verdict_, sharp::Request(mode, *this));
  return absl::OkStatus();
}

sharp::Report NcclBackend::sharp() const {
  return open_ ? started_->session->evidence().ReportWith(verdict_) : sharp::Report{verdict_};
}

absl::Status NcclBackend::AllReduceOnGpus(size_t bytes) {
  FUSECOMM_ASSIGN_OR_RETURN(const std::unique_ptr<Allocation> bucket, Allocate(group_, bytes));
  return group_.Run(Call{.collective = Collective::kAllReduce,
                         .dtype = DType::kFloat32,
                         .in = bucket->memory.data(),
                         .out = bucket->memory.data(),
                         .count = bytes / sizeof(float),
                         .label = "fusecomm: SHARP probe"},
                    {.location = {MemoryKind::kDevice}});
}

sharp::GroupInfo NcclBackend::info() const {
  return {started_->session->api().version_code, group_.size(), topology_.host_count(),
          topology_.most_on_a_host()};
}

}  // namespace fusecomm::nccl
