#include "tools/input/text_rows.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/charset.h"

namespace fusecomm::tools {
namespace {

bool IsBlank(char letter) { return letter == ' ' || letter == '\t'; }

// Letters, digits and the like, which end no cell under any separator.
constexpr absl::CharSet kOrdinary = ~absl::CharSet("\n\t ,;|()[]");

// To its partner, as in "torch.Size([2, 3])"; 0 if `text` begins with none, or with one that stays
// open.
size_t LengthOfBracket(std::string_view text) {
  constexpr size_t kLongest = 1000;
  std::string awaited;
  for (size_t i = 0; i < std::min(text.size(), kLongest) && text[i] != '\n'; ++i) {
    if (text[i] == '(' || text[i] == '[') awaited.push_back(text[i] == '(' ? ')' : ']');
    if (awaited.empty()) return 0;
    if (text[i] != ')' && text[i] != ']') continue;
    if (text[i] != awaited.back()) return 0;
    awaited.pop_back();
    if (awaited.empty()) return i;
  }
  return 0;
}

absl::StatusOr<std::string> TakeQuoted(std::string_view& text) {
  std::string cell;
  for (size_t start = 1;;) {
    const size_t quote = text.find('"', start);
    if (quote == std::string_view::npos) return Invalid("a quote is never closed");
    cell.append(text.substr(start, quote - start));
    if (!text.substr(quote).starts_with("\"\"")) {
      text.remove_prefix(quote + 1);
      return cell;
    }
    cell.push_back('"');
    start = quote + 2;
  }
}

}  // namespace

absl::StatusOr<std::vector<std::string>> TakeRow(std::string_view& text, char separator) {
  const auto separates = [separator](char letter) {
    return separator == ' ' ? IsBlank(letter) : letter == separator;
  };
  std::vector<std::string> cells;
  cells.reserve(4);
  for (bool more = true; more;) {
    while (!text.empty() && IsBlank(text[0]) && (separator == ' ' || text[0] != separator))
      text.remove_prefix(1);
    std::string cell;
    if (text.starts_with('"')) {
      FUSECOMM_ASSIGN_OR_RETURN(cell, TakeQuoted(text));
    }
    size_t end = 0;
    for (; end < text.size(); ++end) {
      if (kOrdinary.contains(text[end])) continue;
      if (text[end] == '\n') break;
      if (separates(text[end])) break;
      if (separator != '\t') end += LengthOfBracket(text.substr(end));
    }
    cell.append(text.substr(0, end));
    absl::StripAsciiWhitespace(&cell);
    cells.push_back(std::move(cell));
    more = end < text.size() && text[end] != '\n';
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return cells;
}

}  // namespace fusecomm::tools
