// Hears of infinities and NaNs from inside a sum, while its inputs still exist.
#pragma once

#include <cstddef>

#include "comm/core/numbers.h"

namespace fusecomm {

// Only host back ends tell it, and only of sums with a larger input than this. A smaller one lies
// in the cache, where its owner can search it cheaply.
inline constexpr size_t kLargestUnwatchedBytes = 256 * kKiB;

// Called under the engine's lock. Every part of the result is some rank's to watch.
class NonFiniteWatcher {
 public:
  virtual void NoteResult() = 0;
  // That element of `rank`'s input is not finite. Returns the next one that is worth hearing of.
  virtual size_t NoteInput(int rank, size_t element) = 0;

 protected:
  ~NonFiniteWatcher() = default;
};

}  // namespace fusecomm
