#include "comm/core/text.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace fusecomm {

std::string NameRanks(std::span<const int> ranks) {
  constexpr size_t kMostNamed = 8;
  std::string text;
  for (size_t i = 0; i < std::min(ranks.size(), kMostNamed); ++i) {
    if (i > 0) text += i + 1 == ranks.size() ? " and " : ", ";
    absl::StrAppend(&text, "rank ", ranks[i]);
  }
  if (ranks.size() > kMostNamed)
    absl::StrAppend(&text, " and ", ranks.size() - kMostNamed, " more");
  return text;
}

std::string FormatBytes(size_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  for (; amount >= 1024; ++unit) amount /= 1024;
  return absl::StrFormat("%.4g %s", amount, kUnits[unit]);
}

}  // namespace fusecomm
