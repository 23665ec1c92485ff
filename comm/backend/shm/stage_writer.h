// Copies into shared memory that other cores have read, and will read again.
//
// Ordinary stores must first take each line from those cores. Between chips that takes twice as
// long as writing around the cache, while within a chip it is the faster way.
#pragma once

#include "comm/memory/host/copy.h"
#include "comm/memory/host/store_choice.h"

namespace fusecomm::shm {

class StageWriter {
 public:
  // A piece of a buffer of `whole_bytes`.
  void Write(std::byte* target, const std::byte* source, size_t bytes, size_t whole_bytes) {
    if (bytes < kernels::StoreChoice::kShortestTimed) return kernels::Copy(target, source, bytes);
    const auto copy = [&](kernels::Stores stores) {
      kernels::CopyWith(stores, target, source, bytes);
    };
    choice_.Run(bytes, whole_bytes, copy, /*handed_on=*/target);
  }

 private:
  kernels::StoreChoice choice_{/*streaming_margin=*/0.8F};
};

}  // namespace fusecomm::shm
