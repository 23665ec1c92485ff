#include "tools/input/text_rows.h"

#include <iconv.h>

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/charset.h"
#include "absl/strings/str_replace.h"

namespace fusecomm::tools {
namespace {

std::optional<std::string> ToUtf8(std::string_view bytes, const char* encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) return std::nullopt;
  std::string text(bytes.size() * 3, '\0');
  char* in = const_cast<char*>(bytes.data());
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left > 0) return std::nullopt;
  text.resize(text.size() - out_left);
  return text;
}

bool IsBlank(char letter) { return letter == ' ' || letter == '\t'; }

// Letters, digits and the like, which end no cell under any separator.
constexpr absl::CharSet kOrdinary = ~absl::CharSet("\n\t ,;|()[]");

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

absl::StatusOr<std::string> DecodeText(std::string_view bytes) {
  const auto is_plain = [](char letter) {
    return (letter >= ' ' && letter <= '~') || letter == '\t' || letter == '\n';
  };
  if (std::ranges::all_of(bytes, is_plain)) return std::string(bytes);
  std::optional<std::string> text;
  if (bytes.size() >= 2 && (bytes.starts_with("\xff\xfe") || bytes[1] == '\0')) {
    text = ToUtf8(bytes, "UTF-16LE");
  } else if (bytes.starts_with("\xfe\xff") || bytes.starts_with('\0')) {
    text = ToUtf8(bytes, "UTF-16BE");
  } else {
    text = ToUtf8(bytes, "UTF-8");
    if (!text) text = ToUtf8(bytes, "WINDOWS-1252");
  }
  if (!text || text->find('\0') != std::string::npos) {
    return Invalid("it is not a text file; give a TSV, CSV or .safetensors file");
  }
  return absl::StrReplaceAll(*text, {{"\r\n", "\n"},
                                     {"\r", "\n"},
                                     {"\ufeff", ""},
                                     {"\u200b", ""},
                                     {"\u00a0", " "},
                                     {"\x1a", ""}});
}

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
    for (int depth = 0; end < text.size(); ++end) {
      if (kOrdinary.contains(text[end])) continue;
      if (text[end] == '\n') break;
      if (separates(text[end]) && (depth == 0 || separator == '\t')) break;
      if (text[end] == '(' || text[end] == '[') ++depth;
      if (text[end] == ')' || text[end] == ']') depth = std::max(depth - 1, 0);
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
