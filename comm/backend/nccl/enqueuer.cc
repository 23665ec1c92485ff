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
    if (transfer.message.tag != 0 || transfer.message.peer == kAnySource) {
      return Unsupported(Describe(transfer.message),
                         ": NCCL has no tags and no recv from any source; on device memory use tag "
                         "0 and name the peer");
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
  const absl::Status status = EnqueueWork(operation);
  FUSECOMM_ASSIGN_OR_RETURN(operation.end, gpu.Record(session_.stream()));
  if (operation.captured)
    operation.end = std::make_unique<CapturedEvent>(gpu, operation.options->location.stream,
                                                    std::move(operation.end));
  return status;
}

absl::Status Enqueuer::EnqueueWork(const Operation& operation) {
  if (session_.refusing()) return Error(absl::StatusCode::kAborted, "the communicator has failed");
  const CallOptions& options = *operation.options;
  FUSECOMM_ASSIGN_OR_RETURN(const auto ready, session_.gpu().Record(options.location.stream));
  FUSECOMM_RETURN_IF_ERROR(ready->Order(session_.stream()));
  if (options.prerequisite != nullptr && options.prerequisite->IsOnStream())
    FUSECOMM_RETURN_IF_ERROR(options.prerequisite->OrderStream(session_.stream()));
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
