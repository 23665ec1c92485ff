// Carries out a CopyList on host memory.
#pragma once

#include "comm/core/copy_list.h"
#include "comm/core/task.h"

namespace fusecomm::kernels {

// Never waits, but pauses now and then.
Task RunCopies(const CopyList& copies);

}  // namespace fusecomm::kernels
