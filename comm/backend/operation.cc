#include "comm/backend/operation.h"

#include <algorithm>

namespace fusecomm {

absl::Status Operation::OrderStream(void* stream) {
  if (!on_stream) return Request::OrderStream(stream);
  if (finished() && !captured) return status();
  return enqueued.ok() ? end->Order(stream) : Wait();
}

size_t Operation::bytes() const {
  if (call != nullptr)
    return MovesData(call->collective) ? call->total_count() * ElementBytes(call->dtype) : 0;
  size_t sum = 0;
  for (const Transfer& transfer : transfers) sum += transfer.message.bytes();
  return sum;
}

bool Operation::Involves(int peer) const {
  return call != nullptr || std::ranges::any_of(transfers, [peer](const Transfer& transfer) {
           return transfer.message.peer == peer;
         });
}

absl::Status CheckFit(const Message& recv, const CallOptions& options, int sender, int receiver,
                      DType dtype, size_t bytes) {
  if ((!options.same_dtype || dtype == recv.dtype) &&
      (!options.same_count || bytes == recv.bytes()))
    return absl::OkStatus();
  return Mismatch("rank ", sender, " sends ", bytes / ElementBytes(dtype), " x ", Name(dtype),
                  " to rank ", receiver, ", whose ", Describe(recv), " is for ", recv.count, " x ",
                  Name(recv.dtype));
}

[[gnu::cold, gnu::noinline]] std::string Describe(const Message& message) {
  return absl::StrCat(
      message.is_send ? "send to " : "recv from ",
      message.peer == kAnySource ? "any rank" : absl::StrCat("rank ", message.peer),
      message.tag >= kFirstReservedTag ? " (internal)" : absl::StrCat(" (tag ", message.tag, ")"));
}

std::string Describe(const Operation& operation) {
  if (const Call* const call = operation.call) {
    if (operation.captured) return absl::StrCat(Name(call->collective), " (in a graph)");
    return Describe(call->stands_for != nullptr ? *call->stands_for : *call, operation.sequence);
  }
  if (operation.transfers.empty()) return "an empty batch";
  const auto waiting = std::ranges::find(operation.transfers, false, &Operation::Transfer::done);
  return Describe(
      operation.Shown(waiting == operation.transfers.end() ? operation.transfers[0] : *waiting));
}

}  // namespace fusecomm
