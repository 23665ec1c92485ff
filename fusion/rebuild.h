// One sync from another: with a better plan, or on another communicator.
#pragma once

#include <memory>

#include "fusion/gradient_sync.h"

namespace fusecomm {

// Collective. A new GradientSync whose buckets fill in the order in which the slowest rank's
// gradients arrived. With `tune`, it also times the group's collectives and cuts the buckets where
// that leaves the least communication exposed. Parameters are copied over; gradients are not.
absl::StatusOr<std::unique_ptr<GradientSync>> Rebuild(GradientSync& sync, bool tune);

// Collective on `comm`. It has the plan that `sync` was created with, which is all that a new rank
// can know, and groups of its own. Parameters are copied over as they are. Without `shards`, it has
// the most up to the first number that divide the ranks.
absl::StatusOr<std::unique_ptr<GradientSync>> Move(GradientSync& sync,
                                                   std::shared_ptr<Communicator> comm,
                                                   std::optional<int> shards);

}  // namespace fusecomm
