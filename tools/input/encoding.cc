#include "tools/input/encoding.h"

#include <iconv.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_replace.h"

namespace fusecomm::tools {
namespace {

std::optional<std::string> Convert(std::string_view bytes, const char* encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) return std::nullopt;
  std::string text(3 * bytes.size(), '\0');
  char* from = const_cast<char*>(std::to_address(bytes.begin()));
  char* to = text.data();
  size_t unread = bytes.size();
  size_t unused = text.size();
  iconv(converter, &from, &unread, &to, &unused);
  iconv_close(converter);
  if (unread != 0) return std::nullopt;
  text.resize(text.size() - unused);
  return text;
}

// The detectors that are small, such as uchardet, misread a file whose only accents are in a few
// names, even in UTF-8, and know no UTF-16 without a byte order mark.
std::optional<std::string> ToUtf8(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff"))
    return Convert(bytes, "UTF-16");
  // In UTF-16, every digit and separator has a zero byte.
  if (std::cmp_greater(std::ranges::count(bytes, '\0'), bytes.size() / 8))
    return Convert(bytes, bytes.find('\0') % 2 == 1 ? "UTF-16LE" : "UTF-16BE");
  std::optional<std::string> text = Convert(bytes, "UTF-8");
  if (text || bytes.starts_with("\ufeff")) return text;
  return Convert(bytes, "CP1252");
}

}  // namespace

absl::StatusOr<std::string> DecodeText(std::string_view bytes) {
  const std::optional<std::string> text = ToUtf8(bytes);
  if (!text || text->find('\0') != std::string::npos) {
    return Invalid(
        "it is not a text file; give a TSV or CSV file in UTF-8, or a .safetensors file");
  }
  return absl::StrReplaceAll(*text, {{"\r\n", "\n"},
                                     {"\r", "\n"},
                                     {"\ufeff", ""},
                                     {"\u200b", ""},
                                     {"\u00a0", " "},
                                     {"\x1a", ""}});
}

}  // namespace fusecomm::tools
