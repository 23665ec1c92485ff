#include "sharp/variables.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "comm/os/machine.h"

namespace fusecomm::sharp {
namespace {

std::string Value(const char* variable) { return EnvironmentVariable(variable).value_or(""); }

// As parseList in NCCL's graph/tuning.cc reads it: "ring;allreduce:^tree,nvls".
bool Allows(const char* variable, Function function, std::string_view choice) {
  const std::string rules = absl::AsciiStrToLower(Value(variable));
  bool allowed = true;
  for (const std::string_view rule : absl::StrSplit(rules, ';', absl::SkipEmpty())) {
    const size_t colon = rule.find(':');
    if (colon != std::string_view::npos &&
        !absl::EqualsIgnoreCase(rule.substr(0, colon),
                                kFunctionNames[static_cast<size_t>(function)]))
      continue;
    std::string_view list = rule.substr(colon + 1);
    const bool excludes = absl::ConsumePrefix(&list, "^");
    const std::set<std::string_view> names = absl::StrSplit(list, ',');
    allowed = names.contains(choice) != excludes;
  }
  return allowed;
}

// The variable that keeps `function` from the switch, or null.
const char* Excluder(Function function) {
  const auto allows = [function](const char* name) { return Allows("NCCL_ALGO", function, name); };
  if (!allows("collnetdirect") && !allows("nvls") &&
      !(function == Function::kAllReduce && allows("collnetchain")))
    return "NCCL_ALGO";
  return Allows("NCCL_PROTO", function, "simple") ? nullptr : "NCCL_PROTO";
}

}  // namespace

bool AllowsSwitch(Function function) { return Excluder(function) == nullptr; }
bool AllowsRing(Function function) { return Allows("NCCL_ALGO", function, "ring"); }

std::optional<std::string> OverridingVariable(Use use) {
  const auto shown = [](const char* variable) {
    return absl::StrCat(variable, "=", Value(variable));
  };
  // The last two are NCCL's own networks, and the switch comes only with the plugin's.
  for (const auto& [variable, value] : {std::pair("NCCL_COLLNET_ENABLE", "0"),
                                        {"NCCL_SHARP_DISABLE", "1"},
                                        {"NCCL_NET_PLUGIN", "none"},
                                        {"NCCL_NET", "Socket"},
                                        {"NCCL_NET", "IB"}}) {
    if (absl::EqualsIgnoreCase(Value(variable), value)) return shown(variable);
  }
  for (const Function function : kFunctions) {
    if (Needs(use, function) && !AllowsSwitch(function)) return shown(Excluder(function));
  }
  return std::nullopt;
}

}  // namespace fusecomm::sharp
