#include "tools/input/values.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "comm/core/numbers.h"

namespace fusecomm::tools {
namespace {

std::string Normalised(std::string_view text) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
}

bool IsDigits(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit);
}

// Like "50,257": one to three digits, and then groups of three.
bool IsGrouped(std::string_view text, char separator) {
  const std::vector<std::string_view> groups = absl::StrSplit(text, separator);
  return groups.size() > 1 && std::ranges::all_of(groups, IsDigits) && groups[0].size() <= 3 &&
         groups[0][0] != '0' &&
         std::all_of(groups.begin() + 1, groups.end(),
                     [](std::string_view group) { return group.size() == 3; });
}

std::string WithoutGrouping(std::string_view text, std::string_view separators) {
  std::string plain(text);
  for (const char separator : separators) {
    if (IsGrouped(text, separator)) std::erase(plain, separator);
  }
  return plain;
}

// A decimal number as the exact fraction digits / denominator.
struct Decimal {
  __uint128_t digits = 0;
  __uint128_t denominator = 1;
};

std::optional<Decimal> ParseDecimal(std::string_view text) {
  constexpr int kMostDigits = 20;
  const std::vector<std::string_view> parts = absl::StrSplit(text, absl::MaxSplits('e', 1));
  const std::pair<std::string_view, std::string_view> sides =
      absl::StrSplit(parts[0], absl::MaxSplits('.', 1));
  std::string digits = WithoutGrouping(sides.first, ",_ '") + std::string(sides.second);
  int exponent = 0;
  if (parts.size() == 2 &&
      (!absl::SimpleAtoi(parts[1], &exponent) || exponent < 0 || exponent > kMostDigits))
    return std::nullopt;
  if (!IsDigits(digits)) return std::nullopt;
  exponent -= static_cast<int>(sides.second.size());
  digits.append(std::max(exponent, 0), '0');
  if (digits.size() > kMostDigits) return std::nullopt;
  Decimal decimal;
  for (const char digit : digits) decimal.digits = decimal.digits * 10 + (digit - '0');
  for (; exponent < 0; ++exponent) decimal.denominator *= 10;
  return decimal;
}

struct Unit {
  std::string_view suffix;
  uint64_t factor;
};

// The number times its unit, or nothing if either is not understood.
std::optional<Decimal> ParseScaled(std::string_view text, std::span<const Unit> units) {
  const size_t end = text.find_last_of("0123456789.") + 1;
  const std::string_view suffix = absl::StripAsciiWhitespace(text.substr(end));
  const auto unit = std::ranges::find(units, suffix, &Unit::suffix);
  std::optional<Decimal> number = ParseDecimal(text.substr(0, end));
  if (!number || unit == units.end()) return std::nullopt;
  number->digits *= unit->factor;
  return number;
}

absl::StatusOr<size_t> ParseDimension(std::string_view text, std::string_view shape) {
  const std::string_view word = absl::StripAsciiWhitespace(text);
  const std::optional<Decimal> number = IsGrouped(word, '.') ? std::nullopt : ParseDecimal(word);
  if (!number || number->digits % number->denominator != 0) {
    return Invalid("the shape '", shape, "' is not whole numbers such as 768x2304 or (768, 2304)");
  }
  // A spreadsheet that writes 1.23E+08 has rounded it.
  if (absl::StrContains(word, '.') && absl::StrContains(word, 'e')) {
    return Invalid("the shape '", shape, "' may have been rounded; write out its digits");
  }
  return static_cast<size_t>(
      std::min<__uint128_t>(number->digits / number->denominator, kMaxBufferBytes + 1));
}

}  // namespace

absl::StatusOr<size_t> ParseBytes(std::string_view text) {
  constexpr auto kUnits = std::to_array<Unit>(
      {{"", 1}, {"k", kKiB}, {"m", kMiB}, {"g", kMiB * kKiB}, {"t", kMiB * kMiB}});
  const std::string lower = Normalised(text);
  std::string_view rest = lower;
  if (!absl::ConsumeSuffix(&rest, "bytes")) absl::ConsumeSuffix(&rest, "b");
  if (rest.size() > 1 && absl::ascii_isalpha(rest[rest.size() - 2]))
    absl::ConsumeSuffix(&rest, "i");
  const std::optional<Decimal> bytes = ParseScaled(rest, kUnits);
  const bool whole_if_bare =
      bytes && (absl::ascii_isalpha(rest.back()) || bytes->digits % bytes->denominator == 0);
  if (!whole_if_bare) return Invalid("'", text, "' is not a size such as 4096, 64K, 32M or 1.5G");
  if (bytes->digits / bytes->denominator > kMaxBufferBytes)
    return Invalid("'", text, "' is over the limit of 256T");
  return static_cast<size_t>(bytes->digits / bytes->denominator);
}

absl::StatusOr<int64_t> ParseCount(std::string_view text) {
  constexpr auto kUnits = std::to_array<Unit>({{"", 1},
                                               {"k", 1'000},
                                               {"m", 1'000'000},
                                               {"b", 1'000'000'000},
                                               {"g", 1'000'000'000},
                                               {"t", 1'000'000'000'000},
                                               {"ki", kKiB},
                                               {"mi", kMiB},
                                               {"gi", kMiB * kKiB}});
  const std::optional<Decimal> count = ParseScaled(Normalised(text), kUnits);
  if (!count || count->digits % count->denominator != 0) {
    return Invalid("'", text, "' is not a whole number such as 512, 524288, 512Ki or 300B");
  }
  if (count->digits / count->denominator > INT64_MAX)
    return Invalid("'", text, "' is over the limit of 2^63");
  return static_cast<int64_t>(count->digits / count->denominator);
}

absl::StatusOr<DType> ParseDType(std::string_view text) {
  // In the order of DType. "<i8" is NumPy's int64, while "I8" is safetensors' int8.
  constexpr std::array<std::string_view, kDTypes.size()> kOtherNames = {
      "f32 fp32 float single <f4",
      "f64 fp64 double <f8",
      "f16 fp16 half <f2",
      "bf16",
      "i8 char |i1",
      "u8 byte |u1",
      "i16 short <i2",
      "i32 int <i4",
      "i64 long <i8",
      "bool_ |b1",
      "u16 <u2",
      "u32 <u4",
      "u64 <u8",
      "f8_e4m3 f8e4m3 float8_e4m3 fp8_e4m3",
      "f8_e5m2 f8e5m2 fp8_e5m2",
      "c64 cfloat <c8",
      "c128 cdouble <c16"};
  const std::string bare = absl::StrReplaceAll(Normalised(text), {{"<class", ""},
                                                                  {"<dtype:", ""},
                                                                  {"dtype(", ""},
                                                                  {")", ""},
                                                                  {">", ""},
                                                                  {"'", ""},
                                                                  {"\"", ""},
                                                                  {" ", ""}});
  const std::string_view name =
      std::string_view(bare).substr(bare.rfind('.') + 1);  // Without "torch.".
  std::vector<std::string_view> known;
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (name == kDTypes[i].name) return static_cast<DType>(i);
    for (const std::string_view other : absl::StrSplit(kOtherNames[i], ' ')) {
      if (name == other) return static_cast<DType>(i);
    }
    known.push_back(kDTypes[i].name);
  }
  return Invalid("'", text, "' is not a dtype; use one of ", absl::StrJoin(known, ", "));
}

absl::StatusOr<Op> ParseOp(std::string_view text) {
  const auto* const found = std::ranges::find(kOpNames, Normalised(text));
  if (found != kOpNames.end()) return static_cast<Op>(found - kOpNames.begin());
  return Invalid("'", text, "' is not an op; use one of ", absl::StrJoin(kOpNames, ", "));
}

// "768x2304", which is most rows of a large table, without the cost of the general reader.
static std::optional<size_t> ParsePlainShape(std::string_view text) {
  size_t count = 1;
  for (const char* at = text.begin();; ++at) {
    size_t dimension = 0;
    const auto [end, error] = std::from_chars(at, text.end(), dimension);
    if (error != std::errc() || __builtin_mul_overflow(count, dimension, &count) ||
        count > kMaxBufferBytes)
      return std::nullopt;
    if (end == text.end()) return count;
    if (*end != 'x') return std::nullopt;
    at = end;
  }
}

absl::StatusOr<size_t> ParseShape(std::string_view text) {
  if (const std::optional<size_t> count = ParsePlainShape(text)) return *count;
  const std::string lower = absl::StrReplaceAll(Normalised(text), {{"torch.size", ""},
                                                                   {"tensorshape", ""},
                                                                   {"×", "x"},
                                                                   {"*", "x"},
                                                                   {"\u00a0", " "},
                                                                   {"\u202f", " "}});
  if (lower.empty()) return Invalid("the shape is missing; a scalar's is () or 1");
  std::string_view inside = lower;
  while (inside.size() >= 2 && ((inside.front() == '(' && inside.back() == ')') ||
                                (inside.front() == '[' && inside.back() == ']'))) {
    inside = absl::StripAsciiWhitespace(inside.substr(1, inside.size() - 2));
  }
  const bool bracketed = inside.size() != lower.size();
  if (bracketed) absl::ConsumeSuffix(&inside, ",");
  if ((bracketed && inside.empty()) || inside == "scalar") return 1;
  if (!bracketed && (IsGrouped(inside, ',') || IsGrouped(inside, ' '))) {
    return Invalid("the shape '", text, "' may be one number or several; write it as ",
                   WithoutGrouping(inside, ", "), " or as ",
                   absl::StrReplaceAll(inside, {{",", "x"}, {" ", "x"}}));
  }

  const auto has = [&](char letter) { return absl::StrContains(inside, letter); };
  const char separator = has('x') ? 'x' : has(',') ? ',' : has(';') ? ';' : ' ';
  __uint128_t count = 1;
  for (const std::string_view word : absl::StrSplit(inside, separator)) {
    if (word.empty() && separator == ' ') continue;
    FUSECOMM_ASSIGN_OR_RETURN(const size_t dimension, ParseDimension(word, text));
    count *= dimension;
    if (count > kMaxBufferBytes)
      return Invalid("the shape '", text, "' is over the limit of 2^48 elements");
  }
  return static_cast<size_t>(count);
}

}  // namespace fusecomm::tools
