// A communicator's settings, read once at its creation.
#pragma once

#include <optional>
#include <string>

#include "comm/os/clock.h"
#include "comm/os/status.h"

namespace fusecomm {

enum class BackendChoice : uint8_t { kAuto, kShm, kUcx };
std::string_view Name(BackendChoice choice);

struct Settings {
  BackendChoice backend = BackendChoice::kAuto;
  Duration timeout = std::chrono::seconds(1800);
  bool progress_thread = true;
  // Ranks with different names count as being on different hosts.
  std::string host_name;

  // The defaults, changed by the FUSECOMM_* variables.
  static absl::StatusOr<Settings> FromEnvironment();
};

}  // namespace fusecomm
