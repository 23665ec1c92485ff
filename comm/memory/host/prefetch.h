// Fetches cache lines for writing ahead of their use.
//
// An Intel core that reads a line from another core and then writes it asks twice, once to share it
// and once to own it. A write prefetch asks once. On AMD's cores, prefetching has shown no gain.
#pragma once

#include <cstddef>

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

// Where a pass over `bytes` stops prefetching: what lies past them may be another core's work.
inline size_t EndOfPrefetch(size_t bytes) {
  return bytes > kPrefetchAheadBytes && WritePrefetchPays() ? bytes - kPrefetchAheadBytes : 0;
}

}  // namespace fusecomm::kernels
