#include "comm/core/signature.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "comm/core/numbers.h"
#include "comm/core/text.h"

namespace fusecomm {
namespace {

std::span<const size_t> AgreedParts(const Call& call) {
  return HasPairwiseCounts(call.collective) ? std::span<const size_t>() : call.counts;
}

std::string ShowScale(const Signature& signature) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), signature.details.scale).ptr};
}

std::string ShowLabel(const Signature& signature) {
  const std::string_view label = signature.details.label.data();
  if (label.empty()) return "none";
  if (label.size() + 1 < signature.details.label.size()) return absl::StrCat("\"", label, "\"");
  return absl::StrCat("\"", label, "...\" (hash ", absl::Hex(signature.details.label_hash), ")");
}

std::string ShowCounts(const Signature& signature) {
  const CallDetails& details = signature.details;
  if (details.part_count == 0) return absl::StrCat(signature.key.count);
  const size_t shown = std::min<size_t>(details.part_count, details.first_parts.size());
  return absl::StrCat("[", absl::StrJoin(std::span(details.first_parts).first(shown), ", "),
                      shown < details.part_count ? ", ...]" : "]");
}

struct Field {
  std::string_view name;
  std::string (*show)(const Signature&);
};

// Causes come before their symptoms: swapped calls differ in label first, and then in count.
constexpr auto kFields = std::to_array<Field>({
    {"collective", [](const Signature& s) { return std::string(Name(s.key.collective)); }},
    {"memory",
     [](const Signature& s) { return std::string(s.details.is_on_device ? "device" : "host"); }},
    {"label", ShowLabel},
    {"count", ShowCounts},
    {"dtype",
     [](const Signature& s) { return std::string(Name(static_cast<DType>(s.key.dtype))); }},
    {"op", [](const Signature& s) { return std::string(Name(static_cast<Op>(s.key.op))); }},
    {"root", [](const Signature& s) { return absl::StrCat(int64_t{s.key.root}); }},
    {"scale", ShowScale},
    {"sequence number", [](const Signature& s) { return absl::StrCat(uint64_t{s.key.sequence}); }},
    {"counts", [](const Signature& s) { return absl::StrCat("hash ", s.key.details_hash); }},
});

}  // namespace

uint64_t DetailsHashOf(const Call& own) {
  if (own.stands_for != nullptr) return MixHash(DetailsHashOf(*own.stands_for), 1) | 1;
  if (own.scale == 1 && own.label.empty() && AgreedParts(own).empty()) return 0;
  uint64_t hash = MixHash(MixHash(0, std::bit_cast<uint64_t>(own.scale)), own.label);
  for (const size_t count : AgreedParts(own)) hash = MixHash(hash, count);
  return hash | 1;
}

CallDetails DetailsOf(const Call& own) {
  const Call& call = own.stands_for != nullptr ? *own.stands_for : own;
  const std::span<const size_t> parts = AgreedParts(call);
  CallDetails details{.scale = call.scale,
                      .label_hash = MixHash(0, call.label),
                      .part_count = static_cast<uint32_t>(parts.size()),
                      .is_on_device = &call != &own};
  std::copy_n(parts.begin(), std::min(parts.size(), details.first_parts.size()),
              details.first_parts.begin());
  call.label.copy(details.label.data(), details.label.size() - 1);
  return details;
}

absl::Status DescribeMismatch(uint64_t sequence, std::span<const int> ranks,
                              std::span<const Signature> signatures) {
  for (const Field& field : kFields) {
    std::map<std::string, std::vector<int>> holders;
    for (size_t i = 0; i < ranks.size(); ++i)
      holders[field.show(signatures[i])].push_back(ranks[i]);
    if (holders.size() < 2) continue;
    // The odd one out is the likely culprit, so it comes first.
    std::vector<std::pair<std::string, std::vector<int>>> camps(holders.begin(), holders.end());
    std::ranges::sort(camps, {}, [](const auto& camp) {
      return std::pair(camp.second.size(), camp.second.front());
    });
    std::vector<std::string> claims;
    claims.reserve(camps.size());
    for (const auto& [value, members] : camps) {
      claims.push_back(
          absl::StrCat(NameRanks(members), members.size() > 1 ? " have " : " has ", value));
    }
    return Mismatch(
        "ranks disagree on the ", field.name, " of call ", sequence,
        &field == kFields.data() ? "" : absl::StrCat(" (", Name(signatures[0].key.collective), ")"),
        ": ", absl::StrJoin(claims, "; "));
  }
  return Mismatch("ranks disagree on call ", sequence);
}

absl::Status DescribePairMismatch(const Call& call, uint64_t sequence, int sender, size_t sent,
                                  int receiver, size_t expected) {
  return Mismatch("ranks disagree on a count of call ", sequence, " (", Name(call.collective),
                  "): rank ", sender, " sends ", sent, " elements to rank ", receiver,
                  ", which expects ", expected);
}

}  // namespace fusecomm
