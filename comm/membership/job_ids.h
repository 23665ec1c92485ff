// Tells one user's jobs apart, which may all have the same key.
#pragma once

#include <string>
#include <string_view>

#include "comm/os/status.h"

namespace fusecomm {

// The ids that this process has from schedulers and launchers, or FUSECOMM_JOB_ID in their place.
std::string OwnJobIds();

// Mismatch if both have an id of one kind, and it differs. A rank that was started through ssh may
// have none.
absl::Status CheckSameJob(std::string_view ids_here, std::string_view ids_of_newcomer);

}  // namespace fusecomm
