#include "comm/transport/ucx/api.h"

#include <utility>

#include "comm/os/shared_library.h"
#include "comm/transport/ucx/kept_signals.h"
#include "comm/transport/ucx/notices.h"

namespace fusecomm::ucx {
namespace {

constexpr std::pair<unsigned, unsigned> kOldestVersion{1, 12};

constexpr std::string_view kBundledName = "fc_ucp.so.0";

// The machine's own comes first, since it has the drivers for the machine's network.
absl::StatusOr<SharedLibrary> OpenLibrary() {
  constexpr const char* kVariable = "FUSECOMM_UCX_LIBRARY";
  absl::StatusOr<SharedLibrary> own = SharedLibrary::Open("libucp.so.0", kVariable);
  if (own.ok()) return own;
  absl::StatusOr<SharedLibrary> bundled =
      SharedLibrary::Open(std::string(kBundledName).c_str(), kVariable);
  return bundled.ok() ? bundled : own;
}

absl::StatusOr<Api> Load() {
  const KeptSignals kept;
  FUSECOMM_ASSIGN_OR_RETURN(SharedLibrary library, OpenLibrary());
  Api api{.path = library.path()};
  const bool is_bundled = api.path.ends_with(kBundledName);
  const std::string prefix = is_bundled ? "fusecomm_" : "";  // As packaging/install.sh gives it.
#define FUSECOMM_BIND(function) library.Bind((prefix + #function).c_str(), api.function);
  FUSECOMM_UCX_FUNCTIONS(FUSECOMM_BIND)
#undef FUSECOMM_BIND
  FUSECOMM_RETURN_IF_ERROR(library.status());

  std::pair<unsigned, unsigned> version;
  unsigned patch = 0;
  api.ucp_get_version(&version.first, &version.second, &patch);
  api.version = absl::StrCat(version.first, ".", version.second, ".", patch);
  if (version < kOldestVersion) {
    return Unsupported(api.path, " is UCX ", api.version, "; install ", kOldestVersion.first, ".",
                       kOldestVersion.second, " or later");
  }
  api.takes_prefixes = version >= std::pair(1U, 17U);
  api.takes_registrations = version >= std::pair(1U, 14U);
  if (!UserSetting("UCX_LOG_LEVEL")) api.ucs_log_push_handler(KeepNotice);
  std::vector<std::pair<const char*, const char*>> settings = {{"LOG_FILE", "stderr"}};
  // It would look for other modules where it was built, and those would load a second UCX.
  if (is_bundled) settings.emplace_back("MODULES", "ib,mlx5,efa");
  for (const auto& [name, value] : settings) {
    if (UserSetting(absl::StrCat("UCX_", name))) continue;
    FUSECOMM_RETURN_IF_ERROR(
        api.Check(absl::StrCat("set ", name), api.ucs_global_opts_set_value(name, value)));
  }
  return api;
}

}  // namespace

absl::StatusOr<const Api*> Api::Get() {
  static const auto& loaded = *new absl::StatusOr<Api>(Load());
  if (!loaded.ok()) {
    return WithContext(
        "UCX cannot be loaded (install the package libucx0, or the RPMs ucx and ucx-ib)",
        loaded.status());
  }
  return &*loaded;
}

std::string Api::Explain(ucs_status_t status) const {
  const std::string notices = TakeNotices();
  return absl::StrCat(ucs_status_string(status), notices.empty() ? "" : ": ", notices);
}

absl::Status Api::Check(std::string_view attempt, ucs_status_t status) const {
  if (status == UCS_OK) return absl::OkStatus();
  return SystemFailure("UCX cannot ", attempt, ": ", Explain(status));
}

}  // namespace fusecomm::ucx
