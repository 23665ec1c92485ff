// Turns a text file's bytes into UTF-8.
#pragma once

#include <string>
#include <string_view>

#include "comm/os/status.h"

namespace fusecomm::tools {

// UTF-8 with "\n" line ends, from UTF-8, UTF-16 or Windows-1252.
absl::StatusOr<std::string> DecodeText(std::string_view bytes);

}  // namespace fusecomm::tools
