// Turns a text file, as editors and spreadsheets save it, into rows of cells.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "comm/os/status.h"

namespace fusecomm::tools {

// UTF-8 with "\n" line ends, from UTF-8, UTF-16 or Windows-1252 with any line ends.
absl::StatusOr<std::string> DecodeText(std::string_view bytes);

// Takes the first row off `text`, with trimmed cells. Quotes protect separators and line breaks,
// and brackets protect separators. The separator is a tab, one of ",;|", or ' ' for any run of
// blanks.
absl::StatusOr<std::vector<std::string>> TakeRow(std::string_view& text, char separator);

}  // namespace fusecomm::tools
