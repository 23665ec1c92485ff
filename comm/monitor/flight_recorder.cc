#include "comm/monitor/flight_recorder.h"

#include "absl/strings/str_join.h"

namespace fusecomm {

void FlightRecorder::Started(Operation& operation) {
  operation.serial = ++serial_;
  Entry& entry = ring_[serial_ % ring_.size()];
  entry.serial = serial_;
  entry.sequence = operation.sequence;
  entry.outcome = "pending";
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
  if (entry.messages > 0) entry.first_message = operation.transfers[0].message;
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
  return absl::StrCat(text, kMemoryKinds[static_cast<size_t>(memory)].suffix);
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

}  // namespace fusecomm
