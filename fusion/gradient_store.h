// Where gradients live, and how a bucket of them becomes one buffer to communicate.
#pragma once

#include <vector>

#include "fusion/bucket_memory.h"
#include "fusion/sync_options.h"

namespace fusecomm {

class GradientStore {
 public:
  // With `in_bucket_memory`, even a lone bound tensor is communicated from there.
  GradientStore(const Plan& plan, const SyncOptions& options, bool in_bucket_memory);

  // Collective, on the communicator that will read the buckets.
  absl::Status Allocate(const std::shared_ptr<Communicator>& comm);

  // A tensor's view in its bucket, or its bound memory, which is null until bound.
  Elements HomeOf(size_t tensor) const;
  void Bind(size_t tensor, std::byte* data) { homes_[tensor] = data; }

  struct BucketBuffer {
    Elements elements;
    // Null if the bucket is communicated where it lies. Valid until the next call for the bucket.
    const CopyList* pack = nullptr;
    const CopyList* unpack = nullptr;
    size_t tensors = 0;
  };
  BucketBuffer BufferOf(size_t bucket);

 private:
  bool NeedsStaging(const Bucket& bucket) const;

  const Plan& plan_;
  const SyncOptions& options_;
  const bool in_bucket_memory_;
  BucketMemory buckets_;
  // One is enough: a bucket is packed only when its turn comes, and unpacked before the next's.
  BucketMemory staging_;
  std::vector<std::byte*> homes_;
  std::vector<CopyList> packs_;
  std::vector<CopyList> unpacks_;
};

}  // namespace fusecomm
