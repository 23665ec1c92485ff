#include "comm/backend/ucx/context.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "comm/backend/ucx/user_settings.h"
#include "comm/os/descriptor.h"
#include "comm/os/machine.h"

namespace fusecomm::ucx {
namespace {

struct Setting {
  std::string_view prefix;  // The transport's name. MM_ is that of a table that several share.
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

constexpr auto kDefaults = std::to_array<Setting>({
    // A blocking connect to a host that is cut off would outlast every deadline.
    {"TCP_", "CONN_NB", "y"},
    // Without this, asking for peer errors turns UCX's shared memory off.
    {"", "MM_ERROR_HANDLING", "y"},
    // How soon a dead peer is noticed on transports that have no connection to break.
    {"", "KEEPALIVE_INTERVAL", "300ms"},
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

absl::Status CheckSpare(int descriptors) {
  // UCX's pool of received messages grows by half of this at a time.
  constexpr size_t kAddressSpaceBytes = size_t{72} << 20;
  FUSECOMM_RETURN_IF_ERROR(CheckSpareDescriptors(descriptors));
  return CheckSpareAddressSpace(kAddressSpaceBytes);
}

}  // namespace

absl::Status CheckResourcesToStart() { return CheckSpare(24); }
absl::Status CheckResourcesToGoOn() { return CheckSpare(2); }

absl::StatusOr<std::shared_ptr<const Context>> Context::Create() {
  FUSECOMM_ASSIGN_OR_RETURN(const Api* api, Api::Get());
  FUSECOMM_RETURN_IF_ERROR(CheckResourcesToStart());
  ucp_config_t* config = nullptr;
  FUSECOMM_RETURN_IF_ERROR(
      api->Check("read its settings", api->ucp_config_read(nullptr, nullptr, &config)));
  const absl::Cleanup release = [&] { api->ucp_config_release(config); };
  std::vector<Setting> defaults(kDefaults.begin(), kDefaults.end());
  if (AllowsLargeBuffers()) std::ranges::copy(kLargeBuffers, std::back_inserter(defaults));
  if (!UserSetsSegments()) std::ranges::copy(kSegments, std::back_inserter(defaults));
  for (const Setting& setting : defaults) {
    if (setting.OfUser()) continue;
    const std::string name = absl::StrCat(api->takes_prefixes ? setting.prefix : "", setting.name);
    FUSECOMM_RETURN_IF_ERROR(
        api->Check("set " + name, api->ucp_config_modify(config, name.c_str(), setting.value)));
  }
  const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES |
                                          UCP_PARAM_FIELD_TAG_SENDER_MASK |
                                          UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                            .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
                            .tag_sender_mask = kSenderMask,
                            .mt_workers_shared = 1};
  ucp_context_h handle = nullptr;
  FUSECOMM_RETURN_IF_ERROR(api->Check(
      "start", api->ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &handle)));
  return std::make_shared<const Context>(*api, handle);
}

std::string SegmentSizes() {
  const auto size = [](const Setting& setting) {
    return absl::StrCat("UCX_TCP_", setting.name, "=",
                        absl::AsciiStrToUpper(setting.OfUser().value_or(
                            UserSetsSegments() ? "UCX's own" : setting.value)));
  };
  return absl::StrCat(size(kSegments[0]), " and ", size(kSegments[1]));
}

std::vector<std::string> Context::Transports() const {
  char* text = nullptr;
  size_t length = 0;
  FILE* stream = open_memstream(&text, &length);
  if (stream == nullptr) return {};
  api_.ucp_context_print_info(handle_, stream);
  std::fclose(stream);
  std::vector<std::string> transports;
  // UCX has no query for this. Its lines read "#  resource 1  :  md 1  dev 1  flags -- tcp/lo".
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    if (line.find(" resource ") != std::string_view::npos) {
      transports.emplace_back(line.substr(line.rfind(' ') + 1));
    }
  }
  std::free(text);
  return transports;
}

}  // namespace fusecomm::ucx
