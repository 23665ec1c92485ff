// Fetches cache lines for writing ahead of their use.
#pragma once

#include <algorithm>
#include <cstddef>

#include "comm/core/numbers.h"

namespace fusecomm::kernels {

inline constexpr size_t kPrefetchAheadBytes = 1024;

inline void PrefetchForWrite(const std::byte* line) {
#if defined(__x86_64__)
  // __builtin_prefetch would fetch for reading, unless the whole build were for newer processors.
  asm volatile("prefetchw %0" : : "m"(*line));
#else
  __builtin_prefetch(line, /*rw=*/1);
#endif
}

inline size_t BytesToNextLine(const std::byte* address) {
  return -reinterpret_cast<uintptr_t>(address) % kCacheLineBytes;
}

// Small calls tend to repeat. This takes the next one's lines from the cores that hold them, while
// nobody waits for that.
inline void ClaimForNextWrite(const std::byte* data, size_t bytes) {
  for (size_t at = 0; at < std::min(bytes, 2 * kKiB); at += kCacheLineBytes)
    PrefetchForWrite(data + at);
}

}  // namespace fusecomm::kernels
