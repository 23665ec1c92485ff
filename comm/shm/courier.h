// A Courier for ranks on one host: each appends to a notice board of its own in the shared file.
#pragma once

#include <memory>

#include "comm/core/courier.h"
#include "comm/shm/host.h"

namespace fusecomm::shm {

// `host` must outlive the result.
absl::StatusOr<std::unique_ptr<Courier>> MakeCourier(const Host& host);

}  // namespace fusecomm::shm
