#include "comm/backend/nccl/backend.h"

#include "comm/backend/nccl/registered_memory.h"

namespace fusecomm::nccl {

absl::Status NcclBackend::Start(const Options& options, bool collnet) {
  FUSECOMM_ASSIGN_OR_RETURN(const std::shared_ptr<Session> session,
                            StartSession(group_, options, collnet));
  // It ends up holding the earlier one, which goes after the lock is released.
  std::unique_ptr<Started> started(
      new Started{session, {*session, options.reproducible}, {*session, health_}});
  const Engine::Lock lock(engine_);
  started_.swap(started);
  open_ = true;
  if (!health_.ok()) session->Refuse();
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

absl::Status NcclBackend::Prepare(Operation& operation) {
  FUSECOMM_RETURN_IF_ERROR(Enqueuer::Check(operation));
  FUSECOMM_RETURN_IF_ERROR(Open(-1));
  const cuda::Gpu::Scope scope(started_->session->gpu());
  FUSECOMM_ASSIGN_OR_RETURN(
      operation.captured, started_->session->gpu().IsCapturing(operation.options->location.stream));
  return absl::OkStatus();
}

absl::Status NcclBackend::Enqueue(Operation& operation) {
  if (!operation.captured) started_->tracker.Expect();
  return started_->enqueuer.Enqueue(operation);
}

// NCCL does not tell what it waits for, and a GPU may be this far behind a peer that has finished.
Duration NcclBackend::LagBehind(int /*peer*/, Departure departure,
                                const Operation& /*running*/) const {
  if (started_->tracker.has_error()) return {};
  return std::chrono::milliseconds(departure == Departure::kClosed ? 10'000 : 400);
}

absl::Status NcclBackend::RequestSharp(sharp::Mode mode, sharp::Use use) {
  FUSECOMM_ASSIGN_OR_RETURN(verdict_, sharp::Request(mode, use, *this));
  return absl::OkStatus();
}

sharp::Report NcclBackend::sharp() const {
  return open_ ? started_->session->evidence().ReportWith(verdict_) : sharp::Report{verdict_};
}

absl::Status NcclBackend::RunOnGpus(sharp::Function function, size_t bytes) {
  FUSECOMM_ASSIGN_OR_RETURN(const std::unique_ptr<Allocation> bucket, Allocate(group_, bytes));
  auto* const whole = reinterpret_cast<float*>(bucket->memory.data());
  Call call{Collective::kAllReduce, DType::kFloat32, Op::kSum, 0, whole, whole,
            bytes / sizeof(float)};
  call.label = "fusecomm: SHARP probe";
  if (function != sharp::Function::kAllReduce) call.count /= group_.size();
  if (function == sharp::Function::kReduceScatter) {
    call.collective = Collective::kReduceScatter;
    call.out = whole + group_.rank() * call.count;
  } else if (function == sharp::Function::kAllGather) {
    call.collective = Collective::kAllGather;
    call.in = whole + group_.rank() * call.count;
  }
  return group_.Run(call, {.location = {MemoryKind::kDevice}});
}

sharp::GroupInfo NcclBackend::info() const {
  return {started_->session->api().version_code, group_.size(), topology_.host_count(),
          topology_.most_on_a_host()};
}

}  // namespace fusecomm::nccl
