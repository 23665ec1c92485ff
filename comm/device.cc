#include "comm/device.h"

namespace fusecomm {

absl::Status DeviceOperation::OrderStream(void* stream) {
  if (finished()) return status();
  if (passed == nullptr) return Wait();
  const cuda::Gpu::Scope scope(gpu);
  return gpu.Follow(stream, passed.get());
}

absl::Status Device::Check(const Call& call) {
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(call.in) | reinterpret_cast<uintptr_t>(call.out);
  if (!Reduces(call.collective) || addresses % ElementBytes(call.dtype) == 0)
    return absl::OkStatus();
  return Invalid("on a GPU, buffers of ", Name(call.dtype), " must be aligned to ",
                 ElementBytes(call.dtype), " bytes");
}

absl::Status Device::Check(std::span<const Message> messages) {
  for (const Message& message : messages) {
    if (message.tag != 0 || message.peer == kAnySource) {
      return Unsupported(Describe(message),
                         ": NCCL has no tags and no recv from any source; on device memory use tag "
                         "0 and name the peer");
    }
  }
  return absl::OkStatus();
}

absl::Status Device::CheckStream(void* stream) const {
  const cuda::Gpu::Scope scope(gpu());
  int capturing = 0;
  FUSECOMM_RETURN_IF_ERROR(gpu().driver().Check(
      "use the stream", gpu().driver().cuStreamIsCapturing(stream, &capturing)));
  if (capturing == 0) return absl::OkStatus();
  return Unsupported(
      "CUDA graph capture is not supported: a replay would have no request and no deadline; make "
      "this call outside the graph");
}

absl::Status Device::Enqueue(DeviceOperation& operation) {
  const nccl::Session::Entry entry(session_);
  const absl::Status status = EnqueueWork(operation);
  FUSECOMM_ASSIGN_OR_RETURN(operation.passed, gpu().Record(session_.stream()));
  return status;
}

absl::Status Device::EnqueueWork(const Operation& operation) {
  FUSECOMM_RETURN_IF_ERROR(session_.IsIdle().status());
  const CallOptions& options = *operation.options;
  FUSECOMM_ASSIGN_OR_RETURN(const cuda::Gpu::PooledEvent ready,
                            gpu().Record(options.location.stream));
  FUSECOMM_RETURN_IF_ERROR(gpu().Follow(session_.stream(), ready.get()));
  if (options.prerequisite != nullptr)
    FUSECOMM_RETURN_IF_ERROR(options.prerequisite->OrderStream(session_.stream()));
  if (operation.call != nullptr) {
    if (operation.call->op == Op::kProd) had_product_ = true;
    return collectives_.Enqueue(*operation.call, options.before, options.after);
  }
  const nccl::Api& api = session_.api();
  return session_.Group([&](nccl::Session::Note note) {
    for (const Operation::Transfer& transfer : operation.transfers) {
      const Message& message = transfer.message;
      if (message.receipt != nullptr) *message.receipt = {message.bytes(), message.peer};
      note(message.is_send ? api.ncclSend(message.data, message.bytes(), nccl::kBytes, message.peer,
                                          session_.comm(), session_.stream())
                           : api.ncclRecv(message.data, message.bytes(), nccl::kBytes, message.peer,
                                          session_.comm(), session_.stream()));
    }
  });
}

absl::StatusOr<bool> Device::HasPassed(const Operation& operation) {
  if (operation.enqueueing) return false;
  const cuda::Event event = static_cast<const DeviceOperation&>(operation).passed.get();
  const cuda::Gpu::Scope scope(gpu());
  const int result = event == nullptr ? 0 : gpu().driver().cuEventQuery(event);
  if (result != cuda::kNotReady) FUSECOMM_RETURN_IF_ERROR(gpu().driver().Check("go on", result));
  // Second, since a kernel that NCCL has given up on ends too.
  if (session_.comm() != nullptr) FUSECOMM_RETURN_IF_ERROR(session_.IsIdle().status());
  return result == 0;
}

bool Device::TryAbort() { return session_.TryAbort(); }

void Device::EndProbe() {
  probes_in_switch_ = session_.counts().in_switch;
  probes_elsewhere_ = session_.counts().elsewhere;
}

SharpReport Device::Report(const sharp::Verdict& verdict) const {
  const sharp::AlgorithmCounts& counts = session_.counts();
  SharpReport report{.verdict = verdict, .in_switch = counts.in_switch - probes_in_switch_};
  report.nvls = counts.nvls > 0                           ? sharp::State::kActive
                : counts.in_switch + counts.elsewhere > 0 ? sharp::State::kInactive
                                                          : sharp::State::kUnknown;
  if (verdict.state != sharp::State::kActive) return report;
  report.fallbacks = counts.elsewhere - probes_elsewhere_ + collectives_.composed();
  if (had_product_ || collectives_.composed() > 0) {
    report.verdict.reason = "some calls had a dtype or op that the switch cannot do";
  } else if (report.fallbacks > 0) {
    report.verdict.reason =
        "NCCL ran some calls without it, as it does for small sizes and for a dtype that the "
        "switch cannot do";
  }
  return report;
}

}  // namespace fusecomm
