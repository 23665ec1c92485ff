#include "comm/backend/nccl/backend.h"

#include "comm/backend/nccl/registered_memory.h"
#include "comm/backend/nccl/sharp_group.h"

namespace fusecomm::nccl {

void NcclBackend::Adopt(const std::shared_ptr<Session>& session) {
  const Engine::Lock lock(engine_);
  started_.reset(new Started{session, {*session, options_.reproducible}, {*session, health_}});
  open_ = true;
  if (!health_.ok()) session->Refuse();
}

absl::Status NcclBackend::Open(int ordinal) {
  if (!open_) {
    const MutexLock lock(opening_mutex_);
    Options options = options_;
    if (ordinal >= 0) options.gpu = ordinal;
    if (!open_) {
      FUSECOMM_ASSIGN_OR_RETURN(const std::shared_ptr<Session> session,
                                StartSession(group_, options, /*collnet=*/false));
      Adopt(session);
    }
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

absl::Status NcclBackend::Prepare(Operation& operation) {
  FUSECOMM_RETURN_IF_ERROR(Enqueuer::Check(operation));
  FUSECOMM_RETURN_IF_ERROR(Open(-1));
  cuda::Gpu& gpu = started_->session->gpu();
  const cuda::Gpu::Scope scope(gpu);
  FUSECOMM_ASSIGN_OR_RETURN(operation.captured,
                            gpu.IsCapturing(operation.options->location.stream));
  using Kind = cuda::Guard::Kind;
  const bool waits = operation.comparison != nullptr && options_.has_progress_thread &&
                     !started_->session->refusing();
  FUSECOMM_ASSIGN_OR_RETURN(operation.gate,
                            cuda::Guard::Create(gpu.guards(), operation.captured ? Kind::kCaptured
                                                              : waits            ? Kind::kClosed
                                                                                 : Kind::kOpen));
  return absl::OkStatus();
}

absl::Status NcclBackend::Enqueue(const std::shared_ptr<Operation>& operation) {
  started_->tracker.Expect(operation);
  absl::Status status = started_->enqueuer.Enqueue(*operation);
  // Its guard does not wait, and the queue may never see it.
  if (!status.ok()) GuardOf(*operation).Finish();
  return status;
}

// NCCL does not tell what it waits for, and a GPU may be this far behind a peer that has finished.
Duration NcclBackend::LagBehind(int /*peer*/, Departure departure,
                                const Operation& /*running*/) const {
  if (started_->tracker.has_error()) return {};
  return std::chrono::milliseconds(departure == Departure::kClosed ? 10'000 : 400);
}

absl::Status NcclBackend::RequestSharp(sharp::Mode mode, sharp::Use use) {
  SharpGroup trial(group_, topology_, options_);
  FUSECOMM_ASSIGN_OR_RETURN(verdict_, sharp::Request(mode, use, options_.reproducible, trial));
  // Without one, the first use of the GPU starts NCCL as if SHARP were off.
  if (const std::shared_ptr<Session> session = trial.TakeSession()) Adopt(session);
  return absl::OkStatus();
}

sharp::Report NcclBackend::sharp() const {
  return open_ ? started_->session->evidence().ReportWith(verdict_) : sharp::Report{verdict_};
}

}  // namespace fusecomm::nccl
