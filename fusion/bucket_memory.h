// Owns an allocation of a communicator.
#pragma once

#include <memory>
#include <utility>

#include "comm/communicator.h"

namespace fusecomm {

struct FreeInCommunicator {
  // Memory that is still in use stays until the communicator goes.
  void operator()(std::byte* data) const { comm->Free(data).IgnoreError(); }

  std::shared_ptr<Communicator> comm;
};
using BucketMemory = std::unique_ptr<std::byte, FreeInCommunicator>;

// Collective.
inline absl::StatusOr<BucketMemory> AllocateBuckets(const std::shared_ptr<Communicator>& comm,
                                                    size_t bytes, MemoryKind memory) {
  FUSECOMM_ASSIGN_OR_RETURN(std::byte* const data, comm->Allocate(bytes, memory));
  return BucketMemory(data, {comm});
}

}  // namespace fusecomm
