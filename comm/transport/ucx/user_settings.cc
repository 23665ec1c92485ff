#include "comm/transport/ucx/user_settings.h"

#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "comm/os/machine.h"

namespace fusecomm::ucx {

// UCX has no call that says where a value came from. The folders are its own, the last one winning.
std::optional<std::string> UserSetting(const std::string& name) {
  std::optional<std::string> value = EnvironmentVariable(name.c_str());
  if (value) return value;
  for (const std::string& folder :
       {std::string("/etc/ucx"), EnvironmentVariable("HOME").value_or("."),
        EnvironmentVariable("UCX_CONFIG_DIR").value_or("."), std::string(".")}) {
    std::ifstream file(folder + "/ucx.conf");
    for (std::string line; std::getline(file, line);) {
      const std::pair<std::string_view, std::string_view> sides =
          absl::StrSplit(line, absl::MaxSplits(absl::ByAnyChar("=:"), 1));
      if (absl::StripAsciiWhitespace(sides.first) == name)
        value = absl::StripAsciiWhitespace(sides.second.substr(0, sides.second.find(';')));
    }
  }
  return value;
}

}  // namespace fusecomm::ucx
