#include "comm/monitor/monitor.h"

namespace fusecomm {

Counters Monitor::counters() const {
  const Engine::Lock lock(engine_);
  return counters_;
}

std::string Monitor::LastCalls() const {
  const Engine::Lock lock(engine_);
  return recorder_->Dump();
}

absl::Status Monitor::CheckHealth(Time now, std::span<const Pending* const> all,
                                  FailureDetector& detector) {
  const absl::Status status = watchdog_.CheckHealth(now, all, detector);
  for (const Pending* pending : all) {
    for (const Operation* oldest : {pending->on_links.front(), pending->in_order.front()}) {
      if (oldest != nullptr && oldest->deadline && oldest->stands_for == nullptr)
        recorder_->Stalls(*oldest, *oldest->deadline - watchdog_.TimeoutOf(*oldest));
    }
  }
  if (OtherHosts* const hosts = all.front()->backend->parts().other_hosts)
    board_->Serve(now, *hosts, detector);
  return status;
}

void Monitor::Left(const absl::Status& reason) const {
  board_->NoteLeft(reason);
  if (!reason.ok() && !(expects_abort && absl::IsAborted(reason)))
    log(LogLevel::kError, reason.message(), ". The last calls here:\n", recorder_->Dump());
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
