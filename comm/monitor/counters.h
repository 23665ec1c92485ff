// How much a communicator has done, and for whom it has waited.
#pragma once

#include <vector>

#include "comm/backend/operation.h"

namespace fusecomm {

struct Counters {
  void Add(const Operation& operation) {
    (operation.call != nullptr ? collective_bytes : message_bytes) += operation.bytes();
    collectives += operation.call != nullptr ? 1 : 0;
    messages += operation.transfers.size();
    fused_collectives += operation.options->fused_tensors > 0 ? 1 : 0;
    fused_tensors += operation.options->fused_tensors;
  }

  uint64_t collectives = 0;
  uint64_t collective_bytes = 0;
  uint64_t messages = 0;
  uint64_t message_bytes = 0;
  uint64_t fused_collectives = 0;
  uint64_t fused_tensors = 0;
  std::vector<Duration> waited_for;  // By rank, as far as health checks saw it.
};

}  // namespace fusecomm
