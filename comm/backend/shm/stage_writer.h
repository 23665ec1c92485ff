// Copies into shared memory that other cores have read, and will read again.
//
// Ordinary stores must first take each line from those cores. Between chips that takes twice as
// long as writing around the cache, while within a chip it is the faster way.
#pragma once

#include "comm/backend/shm/method_choice.h"
#include "comm/core/numbers.h"
#include "comm/memory/host/copy.h"

namespace fusecomm::shm {

class StageWriter {
 public:
  // A piece of a buffer of `whole_bytes`.
  void Write(std::byte* target, const std::byte* source, size_t bytes, size_t whole_bytes) {
    constexpr size_t kShortestTimed = 16 * kKiB;
    if (bytes < kShortestTimed) return kernels::CopyIn(target, source, bytes, whole_bytes);
    const bool streams = choice_.PicksAlternative(whole_bytes);
    const Time start = Now();
    streams ? kernels::CopyBy(kernels::CopyMethod::kStreaming, target, source, bytes)
            : kernels::CopyIn(target, source, bytes, whole_bytes);
    choice_.Note(whole_bytes, streams, bytes, Now() - start);
  }

 private:
  // Streaming also slows the reader, which the writer cannot time.
  MethodChoice choice_{/*margin=*/0.75F, /*uses_between_trials=*/256};
};

}  // namespace fusecomm::shm
