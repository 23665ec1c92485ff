// Start-up by a unique id, as in NCCL. The id says where a thread of its maker listens, and holds
// the secret that admits a rank there. That thread is the Hub of one start-up.
#pragma once

#include <memory>

#include "comm/bootstrap/bootstrap.h"
#include "comm/bootstrap/launcher.h"
#include "comm/transport/tcp/listener.h"

namespace fusecomm {

inline constexpr size_t kUniqueIdBytes = 512;

// An id of at most kUniqueIdBytes, which may be padded.
// The thread listens at one of `ports` for up to `lifetime`. Unless `interfaces` is empty, the id
// names only their addresses. With FUSECOMM_SECRET set, ranks prove that, and the id has no secret.
absl::StatusOr<std::string> MakeUniqueId(tcp::PortRange ports,
                                         std::span<const std::string> interfaces,
                                         Duration lifetime);

absl::StatusOr<std::unique_ptr<Bootstrap>> MakeUniqueIdBootstrap(std::string_view id,
                                                                 RankInfo rank_info);

}  // namespace fusecomm
