// The parameters, laid out like the gradients, so that updated shards can be gathered in place.
#pragma once

#include <vector>

#include "fusion/bucket_memory.h"
#include "fusion/sync_options.h"

namespace fusecomm {

class ParameterStore {
 public:
  // `group` holds one replica; it is null without sharding.
  ParameterStore(const Plan& plan, Communicator* group)
      : plan_(plan), group_(group), offsets_(plan.ByteOffsets(&Bucket::tensor_dtype)) {}

  // Collective.
  absl::Status Allocate(const std::shared_ptr<Communicator>& comm, MemoryKind memory);

  std::byte* ViewOf(size_t tensor) const;

  // One all-gather a bucket, last bucket first: that is the order of the forward pass.
  absl::Status StartGathering(const BufferLocation& location);
  // By bucket; empty if nothing has been started.
  const std::vector<RequestPtr>& requests() const { return requests_; }

 private:
  const Plan& plan_;
  Communicator* group_;
  std::vector<size_t> offsets_;
  std::shared_ptr<std::byte> memory_;
  std::vector<RequestPtr> requests_;
};

}  // namespace fusecomm
