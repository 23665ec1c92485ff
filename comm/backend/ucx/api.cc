#include "comm/backend/ucx/api.h"

#include <array>
#include <csignal>
#include <utility>

#include "comm/backend/ucx/user_settings.h"
#include "comm/os/shared_library.h"

namespace fusecomm::ucx {
namespace {

constexpr std::pair<unsigned, unsigned> kOldestVersion{1, 12};

// On loading, UCX takes over these signals: after it, SIGHUP would no longer end the process.
class KeptSignals {
 public:
  KeptSignals() {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], nullptr, &actions_[i]);
  }
  ~KeptSignals() {
    if (UserSetting("UCX_HANDLE_ERRORS") || UserSetting("UCX_DEBUG_SIGNO")) return;
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &actions_[i], nullptr);
  }

 private:
  static constexpr std::array kSignals = {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
  std::array<struct sigaction, kSignals.size()> actions_{};
};

// The machine's own comes first, since it has the drivers for the machine's network.
absl::StatusOr<SharedLibrary> OpenLibrary() {
  constexpr const char* kVariable = "FUSECOMM_UCX_LIBRARY";
  absl::StatusOr<SharedLibrary> own = SharedLibrary::Open("libucp.so.0", kVariable);
  if (own.ok()) return own;
  absl::StatusOr<SharedLibrary> bundled = SharedLibrary::Open("libfusecomm_ucp.so.0", kVariable);
  return bundled.ok() ? bundled : own;
}

absl::StatusOr<Api> Load() {
  const KeptSignals kept;
  FUSECOMM_ASSIGN_OR_RETURN(SharedLibrary library, OpenLibrary());
  Api api{.path = library.path()};
#define FUSECOMM_BIND(function) library.Bind(#function, api.function);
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
  // UCX writes to stdout about failures that we report ourselves.
  for (const auto& [name, value] :
       {std::pair("LOG_LEVEL", "fatal"), std::pair("LOG_FILE", "stderr")}) {
    if (UserSetting(absl::StrCat("UCX_", name))) continue;
    FUSECOMM_RETURN_IF_ERROR(
        api.Check("quieten its log", api.ucs_global_opts_set_value(name, value)));
  }
  return api;
}

}  // namespace

absl::StatusOr<const Api*> Api::Get() {
  static const auto& loaded = *new absl::StatusOr<Api>(Load());
  if (!loaded.ok()) {
    return WithContext(
        "UCX, which joins hosts, cannot be loaded (install the package ucx or libucx0)",
        loaded.status());
  }
  return &*loaded;
}

absl::Status Api::Check(std::string_view attempt, ucs_status_t status) const {
  if (status == UCS_OK) return absl::OkStatus();
  return SystemFailure("UCX cannot ", attempt, ": ", ucs_status_string(status),
                       " (check UCX_TLS and UCX_NET_DEVICES; UCX_LOG_LEVEL=warn tells more)");
}

}  // namespace fusecomm::ucx
