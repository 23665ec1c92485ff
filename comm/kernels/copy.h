// Copies between buffers that do not overlap, unless they are the same.
#pragma once

#include <cstddef>
#include <cstring>

namespace fusecomm::kernels {

inline void Copy(std::byte* target, const std::byte* source, size_t bytes) {
  if (bytes > 0 && target != source) std::memcpy(target, source, bytes);
}

// For a piece of a buffer of `whole_bytes`. If that is too large to stay in the cache, the stores
// go around it, which saves reading the old contents from memory.
void CopyOut(std::byte* target, const std::byte* source, size_t bytes, size_t whole_bytes);

}  // namespace fusecomm::kernels
