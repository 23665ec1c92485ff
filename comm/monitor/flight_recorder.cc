#include "comm/monitor/flight_recorder.h"

#include <numeric>

#include "absl/strings/str_join.h"
#include "comm/monitor/tracer.h"

namespace fusecomm {
namespace {

size_t CountOf(const Call& call) {
  return std::reduce(call.counts.begin(), call.counts.end(), call.count);
}

}  // namespace

void FlightRecorder::Started(Operation& operation) {
  operation.serial = ++serial_;
  if (settings_.tracer != nullptr) [[unlikely]]
    operation.started = Now();
  Entry& entry = ring_[serial_ % ring_.size()];
  entry.serial = serial_;
  entry.sequence = operation.sequence;
  entry.outcome = "pending";
  entry.on_device = operation.on_device();
  if (const Call* call = operation.call) {
    entry.collective = call->collective;
    entry.dtype = call->dtype;
    entry.op = call->op;
    entry.count = CountOf(*call);
    entry.label[call->label.copy(entry.label.data(), entry.label.size() - 1)] = '\0';
    ++counters_.collectives;
    if (MovesData(call->collective))
      counters_.collective_bytes += entry.count * ElementBytes(call->dtype);
    counters_.fused_collectives += operation.options->fused_tensors > 0 ? 1 : 0;
    counters_.fused_tensors += operation.options->fused_tensors;
    return;
  }
  entry.messages = operation.transfers.size();
  if (entry.messages > 0) entry.first_message = operation.transfers[0].message;
  counters_.messages += entry.messages;
  for (const Operation::Transfer& transfer : operation.transfers)
    counters_.message_bytes += transfer.message.bytes();
}

std::string FlightRecorder::Entry::Describe() const {
  std::string text;
  if (sequence == 0) {
    text = messages == 0 ? "no messages"
                         : absl::StrCat(fusecomm::Describe(first_message), " of ",
                                        first_message.bytes(), " bytes");
    if (messages > 1) absl::StrAppend(&text, ", and ", messages - 1, " more");
  } else {
    text = fusecomm::Describe({.collective = collective, .label = label.data()}, sequence);
    if (MovesData(collective)) absl::StrAppend(&text, " of ", count, " x ", Name(dtype));
    if (Reduces(collective)) absl::StrAppend(&text, ", ", Name(op));
  }
  return on_device ? text + ", on the GPU" : text;
}

std::string FlightRecorder::Dump() const {
  std::string text;
  for (size_t i = 1; i <= ring_.size(); ++i) {
    const Entry& entry = ring_[(serial_ + i) % ring_.size()];
    if (entry.serial != 0) absl::StrAppend(&text, entry.Describe(), ": ", entry.outcome, "\n");
  }
  return text;
}

absl::Status FlightRecorder::WithLastCollectives(const absl::Status& failure) const {
  constexpr size_t kShown = 3;
  if (!absl::IsDeadlineExceeded(failure) && !absl::IsFailedPrecondition(failure)) return failure;
  std::vector<std::string> last;
  for (size_t age = 0; age < std::min<size_t>(serial_, ring_.size()) && last.size() < kShown;
       ++age) {
    const Entry& entry = ring_[(serial_ - age) % ring_.size()];
    if (entry.sequence != 0) last.insert(last.begin(), entry.Describe());
  }
  if (last.empty()) return failure;
  return Error(failure.code(), failure.message(),
               ". The last collectives here: ", absl::StrJoin(last, "; "));
}

void FlightRecorder::Failed(const absl::Status& failure) const {
  if (settings_.log)
    Log(LogLevel::kError, absl::StrCat(failure.message(), ". The last calls here:\n", Dump()));
}

void FlightRecorder::Trace(const Operation& operation) const {
  const Call* call = operation.call;
  if (call == nullptr) {
    size_t bytes = 0;
    for (const Operation::Transfer& transfer : operation.transfers)
      bytes += transfer.message.bytes();
    return settings_.tracer->Record("message", Describe(operation), operation.started, bytes);
  }
  settings_.tracer->Record(
      operation.options->fused_tensors > 0 ? "bucket" : "collective",
      absl::StrCat(Name(call->collective), call->label.empty() ? "" : ": ", call->label),
      operation.started, CountOf(*call) * ElementBytes(call->dtype));
}

}  // namespace fusecomm
