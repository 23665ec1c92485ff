// An out-of-band channel for ranks on several hosts, on a worker that has lain unused since the
// start.
#pragma once

#include <memory>

#include "comm/backend/out_of_band.h"
#include "comm/backend/ucx/worker.h"

namespace fusecomm::ucx {

std::unique_ptr<OutOfBandChannel> MakeOutOfBandChannel(std::unique_ptr<Worker> spare, int rank,
                                                       int size);

}  // namespace fusecomm::ucx
