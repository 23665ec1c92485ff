#include "comm/backend/nccl/enqueuer.h"

namespace fusecomm::nccl {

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

absl::Status Enqueuer::CheckStream(void* stream) const {
  const cuda::Gpu::Scope scope(session_.gpu());
  int capturing = 0;
  FUSECOMM_RETURN_IF_ERROR(session_.gpu().driver().Check(
      "use the stream", session_.gpu().driver().cuStreamIsCapturing(stream, &capturing)));
  if (capturing == 0) return absl::OkStatus();
  return Unsupported(
      "CUDA graph capture is not supported: a replay would have no request and no deadline; make "
      "this call outside the graph");
}

absl::Status Enqueuer::Enqueue(Operation& operation) {
  const Session::Entry entry(session_);
  const absl::Status status = EnqueueWork(operation);
  FUSECOMM_ASSIGN_OR_RETURN(operation.end, session_.gpu().Record(session_.stream()));
  return status;
}

absl::Status Enqueuer::EnqueueWork(const Operation& operation) {
  FUSECOMM_RETURN_IF_ERROR(session_.IsIdle().status());
  const CallOptions& options = *operation.options;
  FUSECOMM_ASSIGN_OR_RETURN(const auto ready, session_.gpu().Record(options.location.stream));
  FUSECOMM_RETURN_IF_ERROR(ready->Order(session_.stream()));
  if (options.prerequisite != nullptr)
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
