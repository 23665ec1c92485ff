#include "comm/operation.h"

namespace fusecomm {

std::string Describe(const Message& message) {
  return absl::StrCat(
      message.is_send ? "send to " : "recv from ",
      message.peer == kAnySource ? "any rank" : absl::StrCat("rank ", message.peer),
      message.tag >= kFirstReservedTag ? " (internal)" : absl::StrCat(" (tag ", message.tag, ")"));
}

}  // namespace fusecomm
