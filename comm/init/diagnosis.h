// What this machine offers each back end, found by trying.
#pragma once

#include <string>
#include <vector>

#include <optional>
#include "comm/init/settings.h"

namespace fusecomm {

struct BackendDiagnosis {
  std::string backend;
  absl::Status status;  // Why it is missing, and what to do.
  std::string version;
  std::string library;
  std::vector<std::string> transports;
};

std::vector<BackendDiagnosis> DiagnoseBackends(const Settings& settings);

struct RdmaDiagnosis {
  std::vector<std::string> devices;
  absl::Status status;  // Why a job would not use them, and what to do.
};
RdmaDiagnosis DiagnoseRdma(const Settings& settings);

// What on this machine keeps SHARP from any group, if anything is known to.
std::optional<std::string> DiagnoseSharp();

}  // namespace fusecomm
