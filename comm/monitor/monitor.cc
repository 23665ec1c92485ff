#include "comm/monitor/monitor.h"

namespace fusecomm {

Counters Monitor::counters() const {
  const Engine::Lock lock(engine_);
  return counters_;
}

std::string Monitor::LastCalls() const {
  const Engine::Lock lock(engine_);
  return recorder_.Dump();
}

void Monitor::Trace(const Operation& operation) const {
  const Call* call = operation.call;
  if (call == nullptr)
    return tracer_->Record("message", Describe(operation), operation.started, operation.bytes());
  tracer_->Record(
      operation.options->fused_tensors > 0 ? "bucket" : "collective",
      absl::StrCat(Name(call->collective), call->label.empty() ? "" : ": ", call->label),
      operation.started, call->total_count() * ElementBytes(call->dtype));
}

}  // namespace fusecomm
