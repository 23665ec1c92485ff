// What the kernel says of this machine's RDMA devices, without UCX.
#pragma once

#include <string>
#include <vector>

#include "comm/os/status.h"

namespace fusecomm::ucx {

// Such as "mlx5_0".
std::vector<std::string> RdmaDevices();

// Fails with what keeps this process from using them, and the remedy.
absl::Status CheckRdmaDevices();

}  // namespace fusecomm::ucx
