// The back end for ranks that all share one host.
#pragma once

#include <memory>

#include "comm/backend/backend.h"
#include "comm/backend/shm/host.h"

namespace fusecomm::shm {

// `host` must outlive the result.
std::unique_ptr<Backend> MakeBackend(Host& host);

}  // namespace fusecomm::shm
