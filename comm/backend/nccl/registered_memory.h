// Bucket memory on a GPU, which NCCL uses in place.
#pragma once

#include "comm/backend/backend.h"
#include "comm/backend/nccl/session.h"

namespace fusecomm::nccl {

// Zeroed.
absl::StatusOr<std::unique_ptr<Allocation>> AllocateRegistered(Session& session, size_t bytes);

}  // namespace fusecomm::nccl
