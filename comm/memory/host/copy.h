// Copies between buffers that do not overlap, unless they are the same.
//
// Long copies use loops of our own. The C library's switch to string instructions, which on some
// processors are eight times slower at the offsets that malloc gives.
#pragma once

#include <cstddef>
#include <cstring>

#include "comm/memory/host/stores.h"

namespace fusecomm::kernels {

void CopyWith(Stores stores, std::byte* target, const std::byte* source, size_t bytes);

inline void Copy(std::byte* target, const std::byte* source, size_t bytes) {
  constexpr size_t kLongestByLibrary = 1024;
  if (bytes > kLongestByLibrary) return CopyWith(Stores::kPlain, target, source, bytes);
  if (bytes > 0 && target != source) std::memcpy(target, source, bytes);
}

// Moves `cell` to `target`, and `source` to `cell`, in one pass. A line that has just come from
// another core then goes back with new contents, and crosses only once in each direction.
void SwapWith(Stores stores, std::byte* target, std::byte* cell, const std::byte* source,
              size_t bytes);

}  // namespace fusecomm::kernels
