// Bootstrap through a host framework's all-gather. That has no deadline, so no rank may leave it
// out: ranks fail together, or not at all.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "comm/bootstrap/bootstrap.h"
#include "comm/bootstrap/launcher.h"

namespace fusecomm {

// Fills `all` with every rank's `own`, which have one length, in rank order.
using HostAllGather = std::function<absl::Status(std::string_view own, std::span<char> all)>;

std::unique_ptr<Bootstrap> MakeAllGatherBootstrap(HostAllGather all_gather,
                                                  const RankInfo& rank_info);

}  // namespace fusecomm
