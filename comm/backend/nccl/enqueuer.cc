#include "comm/backend/nccl/enqueuer.h"

namespace fusecomm::nccl {
namespace {

// CUDA refuses a wait for a captured event once its capture has ended.
class CapturedEvent final : public StreamEvent {
 public:
  CapturedEvent(const cuda::Gpu& gpu, void* origin, std::unique_ptr<StreamEvent> event)
      : gpu_(gpu), origin_(origin), event_(std::move(event)) {}

  absl::StatusOr<bool> HasPassed() const override { return true; }
  absl::Status Order(void* stream) const override {
    const cuda::Gpu::Scope scope(gpu_);
    FUSECOMM_ASSIGN_OR_RETURN(const bool capturing, gpu_.IsCapturing(origin_));
    return capturing ? event_->Order(stream) : absl::OkStatus();
  }

 private:
  const cuda::Gpu& gpu_;
  void* origin_;
  std::unique_ptr<StreamEvent> event_;
};

}  // namespace

absl::Status Enqueuer::Check(const Operation& operation) {
  for (const Operation::Transfer& transfer : operation.transfers) {
    if (transfer.message.peer == kAnySource) {
      return Unsupported(Describe(transfer.message),
                         ": NCCL has no recv from any source; on device memory, name the peer");
    }
  }
  const Call* call = operation.call;
  if (call == nullptr || !Reduces(call->collective)) return absl::OkStatus();
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(call->in) | reinterpret_cast<uintptr_t>(call->out);
  if (addresses % ElementBytes(call->dtype) == 0) return absl::OkStatus();
  return Invalid("on a GPU, buffers of ", Name(call->dtype), " must be aligned to ",
                 ElementBytes(call->dtype), " bytes");
}

absl::Status Enqueuer::Enqueue(Operation& operation) {
  const MutexLock lock(mutex_);
  cuda::Gpu& gpu = session_.gpu();
  const cuda::Gpu::Scope scope(gpu);
  if (operation.captured && session_.refusing()) return Session::Refusal();
  void* const callers = operation.options->location.stream;
  absl::Status status = EnqueueWork(operation);
  status.Update(EnqueueGuard(operation, !status.ok()));
  FUSECOMM_ASSIGN_OR_RETURN(operation.end, gpu.Record(session_.stream()));
  // The request may be over before its guard has run.
  if (!status.ok()) operation.end->Order(callers).IgnoreError();
  if (operation.captured)
    operation.end = std::make_unique<CapturedEvent>(gpu, callers, std::move(operation.end));
  return status;
}

absl::Status Enqueuer::EnqueueGuard(const Operation& operation, bool has_failed) {
  outputs_.clear();
  if (operation.call != nullptr)
    collectives_.ListOutputs(*operation.call, operation.options->after, outputs_);
  for (const Operation::Transfer& transfer : operation.transfers) {
    const Message& message = transfer.message;
    if (!message.is_send && message.bytes() > 0)
      outputs_.push_back({static_cast<std::byte*>(message.data), message.bytes()});
  }
  return GuardOf(operation).Launch(session_.gpu().launcher(),
                                   has_failed ? nullptr : &session_.failed(), outputs_,
                                   session_.stream());
}

absl::Status Enqueuer::EnqueueWork(const Operation& operation) {
  const CallOptions& options = *operation.options;
  FUSECOMM_ASSIGN_OR_RETURN(const auto ready, session_.gpu().Record(options.location.stream));
  FUSECOMM_RETURN_IF_ERROR(ready->Order(session_.stream()));
  if (session_.refusing()) return Session::Refusal();
  if (options.prerequisite != nullptr && options.prerequisite->IsOnStream())
    FUSECOMM_RETURN_IF_ERROR(options.prerequisite->OrderStream(session_.stream()));
  if (operation.captured) {
    FUSECOMM_RETURN_IF_ERROR(
        GuardOf(operation).LaunchStart(session_.gpu().launcher(), session_.stream()));
  }
  if (operation.call != nullptr) {
    return collectives_.Enqueue(*operation.call, options.before, options.after);
  }
  const Api& api = session_.api();
  return session_.Group([&](Session::Note note) {
    for (const Operation::Transfer& transfer : operation.transfers) {
      const Message& message = transfer.message;
      if (message.receipt != nullptr) *message.receipt = {message.bytes(), message.peer};
      note(message.is_send ? api.ncclSend(message.data, message.bytes(), kBytes, message.peer,
                                          session_.comm(), session_.stream())
                           : api.ncclRecv(message.data, message.bytes(), kBytes, message.peer,
                                          session_.comm(), session_.stream()));
    }
  });
}

}  // namespace fusecomm::nccl
