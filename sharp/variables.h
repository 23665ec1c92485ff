// What NCCL's own variables leave of a request for SHARP.
#pragma once

#include <optional>
#include <string>

#include "sharp/policy.h"

namespace fusecomm::sharp {

// Whether NCCL_ALGO and NCCL_PROTO allow the switch; and the ring, without which NCCL may have no
// way to run that function.
bool AllowsSwitch(Function function);
bool AllowsRing(Function function);

// As in "NCCL_NET=Socket".
std::optional<std::string> OverridingVariable(Use use);

}  // namespace fusecomm::sharp
