#include "comm/init/settings.h"

#include <array>
#include <cmath>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "comm/os/machine.h"

namespace fusecomm {
namespace {

constexpr auto kBackendNames = std::to_array<std::string_view>({"auto", "shm", "ucx", "tcp"});

// Leaves `choice` alone if the variable is unset, and otherwise sets it to the word's position.
template <typename Choice>
absl::Status ReadChoice(const char* variable, std::span<const std::string_view> words,
                        Choice& choice) {
  const std::optional<std::string> value = EnvironmentVariable(variable);
  if (!value) return absl::OkStatus();
  const auto found =
      std::ranges::find(words, absl::AsciiStrToLower(absl::StripAsciiWhitespace(*value)));
  if (found == words.end()) {
    return Invalid(variable, " is '", *value, "'; it must be one of ", absl::StrJoin(words, ", "));
  }
  choice = static_cast<Choice>(found - words.begin());
  return absl::OkStatus();
}

absl::Status ReadSwitch(const char* variable, bool& on) {
  const std::optional<std::string> value = EnvironmentVariable(variable);
  if (!value || absl::SimpleAtob(*value, &on)) return absl::OkStatus();
  return ReadChoice(variable, std::to_array<std::string_view>({"off", "on"}), on);
}

absl::Status ReadPorts(const char* variable, tcp::PortRange& ports) {
  const std::optional<std::string> text = EnvironmentVariable(variable);
  if (!text) return absl::OkStatus();
  const std::vector<std::string> ends = absl::StrSplit(*text, absl::ByAnyChar("-:"));
  if (ends.size() <= 2 && absl::SimpleAtoi(ends.front(), &ports.first) &&
      absl::SimpleAtoi(ends.back(), &ports.last) && 0 < ports.first && ports.first <= ports.last &&
      ports.last <= 65535)
    return absl::OkStatus();
  return Invalid(variable, " is '", *text,
                 "'; it must be ports from 1 to 65535, as in 40000-40015");
}

}  // namespace

std::string_view Name(BackendChoice choice) { return kBackendNames[static_cast<size_t>(choice)]; }

absl::StatusOr<Settings> Settings::FromEnvironment() {
  Settings settings{.host_name = EnvironmentVariable("FUSECOMM_HOST").value_or("")};
  FUSECOMM_RETURN_IF_ERROR(ReadChoice("FUSECOMM_BACKEND", kBackendNames, settings.backend));
  FUSECOMM_RETURN_IF_ERROR(ReadSwitch("FUSECOMM_ENCRYPT", settings.encrypt));
  FUSECOMM_RETURN_IF_ERROR(ReadPorts("FUSECOMM_PORT_RANGE", settings.ports));
  FUSECOMM_RETURN_IF_ERROR(ReadSwitch("FUSECOMM_UCX_WAKEUP", settings.ucx_wakeup));
  settings.interfaces = absl::StrSplit(EnvironmentVariable("FUSECOMM_INTERFACE").value_or(""),
                                       absl::ByAnyChar(", "), absl::SkipWhitespace());
  FUSECOMM_RETURN_IF_ERROR(ReadSwitch("FUSECOMM_PROGRESS_THREAD", settings.progress_thread));
  FUSECOMM_RETURN_IF_ERROR(ReadSwitch("FUSECOMM_REPRODUCIBLE", settings.reproducible));
  FUSECOMM_RETURN_IF_ERROR(ReadSwitch("FUSECOMM_COMPARE_GPU_CALLS", settings.compare_gpu_calls));
  FUSECOMM_RETURN_IF_ERROR(ReadSwitch("FUSECOMM_FIND_NON_FINITE", settings.find_non_finite));
  FUSECOMM_RETURN_IF_ERROR(
      ReadChoice("FUSECOMM_SHARP", sharp::kModeNames, settings.data_parallel_sharp));
  if (const std::optional<std::string> text = EnvironmentVariable("FUSECOMM_TIMEOUT")) {
    double seconds = 0;
    if (!absl::SimpleAtod(*text, &seconds) || std::isnan(seconds) || seconds <= 0) {
      return Invalid("FUSECOMM_TIMEOUT is '", *text, "'; it must be a positive number of seconds");
    }
    settings.timeout = FromSeconds(seconds);
  }
  return settings;
}

}  // namespace fusecomm
