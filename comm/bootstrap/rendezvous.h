// The built-in bootstrap: every rank connects to rank 0, which gathers and hands out.
#pragma once

#include <memory>

#include "comm/bootstrap/bootstrap.h"
#include "comm/bootstrap/launcher.h"

namespace fusecomm {

// Without a secret, it takes the user's key file.
// Connects on first use. Rank 0 stops listening once all have joined, so the address can be reused.
absl::StatusOr<std::unique_ptr<Bootstrap>> MakeRendezvous(RankInfo rank_info);

}  // namespace fusecomm
