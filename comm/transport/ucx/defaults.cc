#include "comm/transport/ucx/defaults.h"

#include <algorithm>
#include <array>
#include <fstream>

#include "absl/strings/ascii.h"
#include "comm/transport/ucx/user_settings.h"

namespace fusecomm::ucx {
namespace {

struct Setting {
  std::string_view prefix;  // The transport's name. A table that several share is in `name`.
  const char* name;
  const char* value;

  std::optional<std::string> OfUser() const {
    return UserSetting(absl::StrCat("UCX_", prefix, name));
  }
};

// UCX's own 8 KiB segments cost three to four times the time on large messages. These hold
// kMessageBytes and its headers. UCX refuses to send larger ones than it receives, so a user who
// sets one of them gets UCX's own default for the other.
constexpr auto kSegments =
    std::to_array<Setting>({{"TCP_", "TX_SEG_SIZE", "260K"}, {"TCP_", "RX_SEG_SIZE", "260K"}});

// The TCP connection beside UCX's tells of a death, and silence is for the call's deadline to
// judge.
constexpr auto kPatience = std::to_array<Setting>({
    {"", "KEEPALIVE_INTERVAL", "inf"},
    {"", "UD_TIMEOUT", "1000000s"},
    // The device resends at most seven times, and only after this long, so a longer time would make
    // each lost packet cost more. This is NCCL's choice too.
    {"", "RC_TIMEOUT", "4.3s"},
});

// Buffers that hold all messages in flight. Linux cuts a request down to its limit and then stops
// sizing the buffer itself, so asking pays only where the limit allows it.
constexpr auto kLargeBuffers =
    std::to_array<Setting>({{"TCP_", "SNDBUF", "4M"}, {"TCP_", "RCVBUF", "4M"}});

bool UserSetsSegments() { return kSegments[0].OfUser() || kSegments[1].OfUser(); }

bool AllowsLargeBuffers() {
  return std::ranges::all_of(
      std::array{"/proc/sys/net/core/wmem_max", "/proc/sys/net/core/rmem_max"},
      [](const char* file) {
        size_t limit = 0;
        return std::ifstream(file) >> limit && limit >= size_t{4} << 20;
      });
}

}  // namespace

std::vector<std::pair<std::string, std::string>> DefaultSettings(const Api& api, bool rdma_only) {
  std::vector<Setting> defaults(kPatience.begin(), kPatience.end());
  if (rdma_only) {
    defaults.push_back({"", "TLS", "ib"});
  } else {
    // A blocking connect to a host that is cut off would outlast every deadline.
    defaults.push_back({"TCP_", "CONN_NB", "y"});
    // Asking for peer errors turns UCX's shared memory off. It stays off unless the user chooses
    // the transports, since it hangs between containers that share IPC but not PIDs.
    if (UserSetting("UCX_TLS")) defaults.push_back({"", "MM_ERROR_HANDLING", "y"});
    if (AllowsLargeBuffers()) std::ranges::copy(kLargeBuffers, std::back_inserter(defaults));
    if (!UserSetsSegments()) std::ranges::copy(kSegments, std::back_inserter(defaults));
  }
  std::vector<std::pair<std::string, std::string>> settings;
  for (const Setting& setting : defaults) {
    if (setting.OfUser()) continue;
    settings.emplace_back(absl::StrCat(api.takes_prefixes ? setting.prefix : "", setting.name),
                          setting.value);
  }
  return settings;
}

std::string SegmentSizes() {
  const auto size = [](const Setting& setting) {
    return absl::StrCat("UCX_TCP_", setting.name, "=",
                        absl::AsciiStrToUpper(setting.OfUser().value_or(
                            UserSetsSegments() ? "UCX's own" : setting.value)));
  };
  return absl::StrCat(size(kSegments[0]), " and ", size(kSegments[1]));
}

}  // namespace fusecomm::ucx
