// An out-of-band channel for ranks on one host: each appends to a buffer of its own in the shared
// file.
#pragma once

#include <memory>

#include "comm/backend/shm/host.h"
#include "comm/membership/out_of_band.h"

namespace fusecomm::shm {

// `host` must outlive the result.
absl::StatusOr<std::unique_ptr<OutOfBandChannel>> MakeOutOfBandChannel(Host& host);

}  // namespace fusecomm::shm
