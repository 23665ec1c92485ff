// The host's memory, as a kind like any other.
#pragma once

#include "comm/memory/memory.h"

namespace fusecomm {

Memory& HostMemory();

}  // namespace fusecomm
