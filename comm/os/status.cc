#include "comm/os/status.h"

#include <string>
#include <system_error>

namespace fusecomm {

absl::Status ErrnoError(std::string_view attempt, int error) {
  const std::string text =
      absl::StrCat("cannot ", attempt, ": ", std::generic_category().message(error));
  switch (error) {
    case EMFILE:
    case ENFILE:
      return Exhausted(text, " (raise the limit on open files, ulimit -n)");
    case ENOMEM:
    case ENOSPC:
      return Exhausted(text, " (free some memory, or raise ulimit -v)");
    default:
      return SystemFailure(text);
  }
}

absl::Status WithContext(std::string_view context, const absl::Status& status) {
  return status.ok() ? status : Error(status.code(), context, ": ", status.message());
}

}  // namespace fusecomm
