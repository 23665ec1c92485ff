// Where our defaults differ from UCX's own.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "comm/transport/ucx/api.h"

namespace fusecomm::ucx {

// Names and values for ucp_config_modify(), without those that the user has set.
std::vector<std::pair<std::string, std::string>> DefaultSettings(const Api& api, bool rdma_only);

// Ranks must agree on these: a segment that is larger than its receiver's crashes that.
std::string SegmentSizes();

}  // namespace fusecomm::ucx
