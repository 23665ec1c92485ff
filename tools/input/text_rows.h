// Turns a text file, as editors and spreadsheets save it, into rows of cells.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "comm/os/status.h"

namespace fusecomm::tools {

// Takes the first row off `text`, with trimmed cells. Quotes protect separators and line breaks,
// and brackets protect separators. The separator is a tab, one of ",;|", or ' ' for any run of
// blanks.
absl::StatusOr<std::vector<std::string>> TakeRow(std::string_view& text, char separator);

}  // namespace fusecomm::tools
