#include "tests/doubles/tuning.h"

#include <strings.h>

#include <sstream>
#include <vector>

#include "tests/doubles/device.h"

namespace fusecomm::doubles {
namespace {

bool AreAlike(const std::string& a, std::string_view b) {
  return strcasecmp(a.c_str(), std::string(b).c_str()) == 0;
}

// parseList: each rule that applies sets all choices anew.
bool IsEnabled(const char* variable, std::string_view function, std::string choice) {
  std::erase(choice, '_');
  std::istringstream rules{std::string(Variable(variable))};
  bool is_enabled = true;
  for (std::string rule; std::getline(rules, rule, ';');) {
    if (const size_t colon = rule.find(':'); colon != std::string::npos) {
      if (!AreAlike(rule.substr(0, colon), function)) continue;
      rule.erase(0, colon + 1);
    }
    const bool is_negated = rule.starts_with('^');
    is_enabled = is_negated;
    std::istringstream names(rule.substr(is_negated ? 1 : 0));
    for (std::string name; std::getline(names, name, ',');) {
      if (AreAlike(name, choice)) is_enabled = !is_negated;
    }
  }
  return is_enabled;
}

}  // namespace

const char* ChooseAlgorithm(std::string_view function, size_t bytes, Means means) {
  const std::string_view topology = Variable("DOUBLES_TOPOLOGY");
  const bool is_all_reduce = function == "AllReduce";
  const bool is_dgx = topology == "h100x8";
  const bool switch_wins = bytes >= (is_dgx ? 256 << 10 : 1 << 10) && topology != "slow" &&
                           (is_all_reduce || topology != "h100x1");
  const bool has_tree = is_dgx && is_all_reduce && means.nodes > 1;

  struct Candidate {
    const char* name;
    bool applies;
  };
  for (const auto [name, applies] : std::vector<Candidate>{
           {"NVLS_TREE", has_tree && means.nodes == 2 && bytes > 29'000'000},
           {"NVLS", (means.has_switch && switch_wins && is_dgx) || means.has_nvls},
           {"COLLNET_DIRECT", means.has_switch && switch_wins},
           {"RING", true},
           {"TREE", is_all_reduce},
           {"NVLS_TREE", has_tree},
           {"COLLNET_DIRECT", means.has_switch},
           {"COLLNET_CHAIN", means.has_switch && is_all_reduce}}) {
    const bool needs_simple = name[0] == 'N' || name[0] == 'C';
    if (applies && IsEnabled("NCCL_ALGO", function, name) &&
        (!needs_simple || IsEnabled("NCCL_PROTO", function, "Simple")))
      return name;
  }
  return nullptr;
}

}  // namespace fusecomm::doubles
