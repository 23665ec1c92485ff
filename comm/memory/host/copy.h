// Copies between buffers that do not overlap, unless they are the same.
#pragma once

#include <cstddef>
#include <cstring>

namespace fusecomm::kernels {

inline void Copy(std::byte* target, const std::byte* source, size_t bytes) {
  if (bytes > 0 && target != source) std::memcpy(target, source, bytes);
}

// For a piece of a buffer of `whole_bytes`, which may be too large to stay in the cache: into that
// buffer, and out of it into memory that another core has read.
void CopyOut(std::byte* target, const std::byte* source, size_t bytes, size_t whole_bytes);
void CopyIn(std::byte* target, const std::byte* source, size_t bytes, size_t whole_bytes);

// CopyIn(), for a caller that reads as many bytes at `next` afterwards. From main memory, two
// streams come faster together than one after the other.
void CopyInAndFetch(std::byte* target, const std::byte* source, size_t bytes, size_t whole_bytes,
                    const std::byte* next);

// For a `source` that another core has written, and that this one will write next.
void CopyAndPrefetch(std::byte* target, const std::byte* source, size_t bytes);

// The ways from which those choose.
enum class CopyMethod {
  kStreaming,  // Stores go around the cache, which saves reading the old contents from memory.
  kPrefetchingTarget,
  kPrefetchingBoth,
};
void CopyBy(CopyMethod method, std::byte* target, const std::byte* source, size_t bytes);

}  // namespace fusecomm::kernels
