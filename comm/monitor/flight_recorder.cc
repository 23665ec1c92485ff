#include "comm/monitor/flight_recorder.h"

#include "absl/strings/str_join.h"

namespace fusecomm {
namespace {

void Fill(CallLog::Entry& entry, const Operation& operation) {
  entry.serial = operation.serial;
  entry.sequence = operation.sequence;
  entry.outcome = CallLog::Outcome::kPending;
  entry.memory = operation.options->location.memory;
  if (const Call* call = operation.call) {
    entry.collective = call->collective;
    entry.dtype = call->dtype;
    entry.op = call->op;
    entry.count = call->total_count();
    entry.label[call->label.copy(entry.label.data(), entry.label.size() - 1)] = '\0';
    return;
  }
  entry.messages = operation.transfers.size();
  for (const Operation::Transfer& transfer : operation.transfers) {
    entry.message = transfer.message;
    if (!transfer.done) break;
  }
}

}  // namespace

void FlightRecorder::Started(Operation& operation, uint64_t order) {
  operation.serial = ++serial_;
  CallLog::Entry& entry = log_.ring[serial_ % log_.ring.size()];
  Fill(entry, operation);
  entry.order = order;
  if (operation.call != nullptr) log_.collectives = operation.sequence;
}

void FlightRecorder::Stalls(const Operation& operation, Time since) {
  Fill(StallOf(operation).call, operation);
  StallOf(operation).since = since;
}

std::string CallLog::Entry::Describe() const {
  std::string text;
  if (sequence == 0) {
    text = messages == 0
               ? "no messages"
               : absl::StrCat(fusecomm::Describe(message), " of ", message.bytes(), " bytes");
    if (messages > 1) absl::StrAppend(&text, ", and ", messages - 1, " more");
  } else {
    text = fusecomm::Describe({.collective = collective, .label = label.data()}, sequence);
    if (MovesData(collective)) absl::StrAppend(&text, " of ", count, " x ", Name(dtype));
    if (Reduces(collective)) absl::StrAppend(&text, ", ", Name(op));
  }
  return absl::StrCat(text, kMemoryKinds[static_cast<size_t>(memory)].suffix);
}

std::string FlightRecorder::Dump() const {
  constexpr std::array kOutcomes = {"pending", "done", "failed"};
  std::string text;
  for (size_t i = 1; i <= log_.ring.size(); ++i) {
    const CallLog::Entry& entry = log_.ring[(serial_ + i) % log_.ring.size()];
    if (entry.serial != 0)
      absl::StrAppend(&text, entry.Describe(), ": ", kOutcomes[static_cast<size_t>(entry.outcome)],
                      "\n");
  }
  return text;
}

absl::Status FlightRecorder::WithLastCollectives(const absl::Status& failure) const {
  constexpr size_t kShown = 3;
  if (!absl::IsDeadlineExceeded(failure) && !absl::IsFailedPrecondition(failure)) return failure;
  std::vector<std::string> last;
  for (size_t age = 0; age < std::min<size_t>(serial_, log_.ring.size()) && last.size() < kShown;
       ++age) {
    const CallLog::Entry& entry = log_.ring[(serial_ - age) % log_.ring.size()];
    if (entry.sequence != 0) last.insert(last.begin(), entry.Describe());
  }
  if (last.empty()) return failure;
  return Error(failure.code(), failure.message(),
               ". The last collectives here: ", absl::StrJoin(last, "; "));
}

}  // namespace fusecomm
