#include "tools/status/screen.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace fusecomm::tools {
namespace {

constexpr size_t kMostGroups = 8;

std::string CallsOf(const RankReport& rank) {
  std::string text;
  if (!rank.last_calls.empty()) absl::StrAppend(&text, "  last:    ", rank.last_calls.back(), "\n");
  if (const size_t count = rank.pending_calls.size(); count > 0)
    absl::StrAppend(&text, "  pending: ", rank.pending_calls[0], count > 1 ? ", and more" : "",
                    "\n");
  if (!rank.failure.empty()) absl::StrAppend(&text, "  failure: ", rank.failure, "\n");
  return text;
}

// Those that are waited for come first, and then the smallest.
std::vector<std::vector<int>> GroupAlike(const JobReport& report, bool ignoring_numbers) {
  const auto is_awaited = [&](int rank) {
    return std::ranges::binary_search(report.waiting_for, rank);
  };
  std::map<std::string, std::vector<int>> alike;
  for (const RankReport& rank : report.ranks) {
    std::string key = absl::StrCat(is_awaited(rank.rank) ? "*" : "", rank.state, CallsOf(rank));
    if (ignoring_numbers) std::erase_if(key, absl::ascii_isdigit);
    alike[key].push_back(rank.rank);
  }
  std::vector<std::vector<int>> groups;
  groups.reserve(alike.size());
  for (auto& [key, ranks] : alike) groups.push_back(std::move(ranks));
  std::ranges::sort(groups, {}, [&](const std::vector<int>& ranks) {
    return std::tuple(!is_awaited(ranks[0]), ranks.size(), ranks[0]);
  });
  return groups;
}

}  // namespace

std::string Screen(const JobReport& report) {
  std::vector<std::vector<int>> groups = GroupAlike(report, /*ignoring_numbers=*/false);
  const bool are_many = groups.size() > kMostGroups;
  if (are_many) groups = GroupAlike(report, /*ignoring_numbers=*/true);
  std::string text = report.summary + "\n\n";
  for (const std::vector<int>& ranks :
       std::span(groups).first(std::min(groups.size(), kMostGroups))) {
    const RankReport& first = report.ranks[ranks[0]];
    absl::StrAppend(&text, NameRanges(ranks), ": ", first.state);
    if (first.waited_seconds > 0) absl::StrAppendFormat(&text, " for %.1f s", first.waited_seconds);
    if (ranks.size() == 1)
      absl::StrAppend(&text, " (pid ", first.pid, " on host ", first.host, ")");
    if (ranks.size() > 1 && are_many) absl::StrAppend(&text, "; for example, rank ", first.rank);
    absl::StrAppend(&text, "\n", CallsOf(first));
  }
  if (groups.size() > kMostGroups)
    absl::StrAppend(&text, "and ", groups.size() - kMostGroups,
                    " more groups; --json lists every rank\n");
  return text;
}

}  // namespace fusecomm::tools
