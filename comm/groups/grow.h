// Takes a new process into a running job.
#pragma once

#include <memory>

#include "comm/bootstrap/join_listener.h"
#include "comm/groups/shrink.h"

namespace fusecomm {

// Collective. Null, after one small all-reduce, if no rank's `listener` (which may be null) has a
// joiner. Otherwise it closes `comm`, and gives the one that replaces it.
absl::StatusOr<std::shared_ptr<Communicator>> Grow(Communicator& comm, JoinListener* listener,
                                                   const Regrouping& how);

// The joiner's side.
absl::StatusOr<std::shared_ptr<Communicator>> Join(const std::shared_ptr<Runtime>& runtime,
                                                   const JoinTerms& terms,
                                                   const Settings& settings);

}  // namespace fusecomm
