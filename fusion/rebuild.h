// A better plan, from what the last step showed.
#pragma once

#include <memory>

#include "fusion/gradient_sync.h"

namespace fusecomm {

// Collective. A new GradientSync whose buckets fill in the order in which the slowest rank's
// gradients arrived. With `tune`, it also times the group's collectives and cuts the buckets where
// that leaves the least communication exposed. Parameters are copied over; gradients are not.
absl::StatusOr<std::unique_ptr<GradientSync>> Rebuild(GradientSync& sync, bool tune);

}  // namespace fusecomm
