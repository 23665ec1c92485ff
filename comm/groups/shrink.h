// A new communicator for the ranks that are left of a failed one.
#pragma once

#include <memory>

#include "comm/communicator.h"

namespace fusecomm {

// Every survivor calls it. It aborts `failed` if that has not failed yet. A rank that is neither
// known to be gone nor calls within `patience` is left out, if the others outnumber such ranks.
absl::StatusOr<std::shared_ptr<Communicator>> Shrink(Communicator& failed, Duration patience,
                                                     const Settings& settings);

}  // namespace fusecomm
