// Finds a running job, and collects what all its hosts show of it.
#pragma once

#include <optional>
#include <vector>

#include "comm/monitor/comm_view.h"
#include "comm/os/status.h"

namespace fusecomm::tools {

// The job's communicators, its world first. `pid` is that of a rank or of a process above one; it
// may be left out if this user has one job here. Other hosts have a second and a half to answer.
absl::StatusOr<std::vector<CommView>> SurveyJob(std::optional<int> pid);

}  // namespace fusecomm::tools
