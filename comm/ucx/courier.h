// A Courier for ranks on several hosts, on a worker that has lain unused since the start.
#pragma once

#include <memory>

#include "comm/core/courier.h"
#include "comm/ucx/worker.h"

namespace fusecomm::ucx {

std::unique_ptr<Courier> MakeCourier(std::unique_ptr<Worker> spare, int rank, int size);

}  // namespace fusecomm::ucx
