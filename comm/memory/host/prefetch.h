// Fetches cache lines for writing ahead of their use.
//
// An Intel core that reads a line from another core and then writes it asks twice, once to share it
// and once to own it. A write prefetch asks once. On AMD's cores that gains nothing within a pass.
#pragma once

#include <algorithm>
#include <cstddef>

#include "comm/core/numbers.h"

namespace fusecomm::kernels {

inline constexpr size_t kPrefetchAheadBytes = 1024;

#if defined(__x86_64__)
inline bool WritePrefetchPays() { return __builtin_cpu_is("intel"); }
// __builtin_prefetch would fetch for reading, unless the whole build were for newer processors.
inline void PrefetchForWrite(const std::byte* line) { asm volatile("prefetchw %0" : : "m"(*line)); }
#else
inline bool WritePrefetchPays() { return false; }
inline void PrefetchForWrite(const std::byte* /*line*/) {}
#endif

// Small calls tend to repeat. This takes the next one's lines from the cores that hold them, while
// nobody waits for that.
inline void ClaimForNextWrite(const std::byte* data, size_t bytes) {
  for (size_t at = 0; at < std::min(bytes, 2 * kKiB); at += kCacheLineBytes)
    PrefetchForWrite(data + at);
}

// Where a pass over `bytes` stops prefetching: what lies past them may be another core's work.
inline size_t EndOfPrefetch(size_t bytes) {
  return bytes > kPrefetchAheadBytes && WritePrefetchPays() ? bytes - kPrefetchAheadBytes : 0;
}

}  // namespace fusecomm::kernels
