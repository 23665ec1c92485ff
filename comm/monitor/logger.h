// Where a communicator's log goes. The library itself never prints.
#pragma once

#include <functional>
#include <string>

#include "absl/strings/str_cat.h"

namespace fusecomm {

// The numbers are those of the C ABI.
enum class LogLevel : uint8_t { kError, kWarning, kInfo };
using LogFunction = std::function<void(LogLevel level, const std::string& message)>;

struct Logger {
  template <typename... Words>
  void operator()(LogLevel level, const Words&... words) const {
    if (function) function(level, absl::StrCat("[", rank, "] ", words...));
  }

  int rank;
  LogFunction function;
};

}  // namespace fusecomm
