#include "comm/backend/operation.h"
#include <algorithm>

namespace fusecomm {

std::string Describe(const Message& message) {
  return absl::StrCat(
      message.is_send ? "send to " : "recv from ",
      message.peer == kAnySource ? "any rank" : absl::StrCat("rank ", message.peer),
      message.tag >= kFirstReservedTag ? " (internal)" : absl::StrCat(" (tag ", message.tag, ")"));
}

std::string Describe(const Operation& operation) {
  if (operation.call != nullptr) return Describe(*operation.call, operation.sequence);
  if (operation.transfers.empty()) return "an empty batch";
  const auto waiting = std::ranges::find(operation.transfers, false, &Operation::Transfer::done);
  return Describe(
      (waiting == operation.transfers.end() ? operation.transfers[0] : *waiting).message);
}

}  // namespace fusecomm
