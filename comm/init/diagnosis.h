// What this machine offers each back end, found by trying.
#pragma once

#include <string>
#include <vector>

#include <optional>
#include "comm/os/status.h"

namespace fusecomm {

struct BackendDiagnosis {
  std::string backend;
  absl::Status status;  // Why it is missing, and what to do.
  std::string version;
  std::string library;
  std::vector<std::string> transports;
};

std::vector<BackendDiagnosis> DiagnoseBackends();

// What on this machine keeps SHARP from any group, if anything is known to.
std::optional<std::string> DiagnoseSharp();

}  // namespace fusecomm
