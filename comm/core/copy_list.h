// Local work on many separate buffers at once: packing, unpacking, accumulating and zeroing.
#pragma once

#include <cstddef>
#include <vector>

#include "comm/core/dtype.h"

namespace fusecomm {

struct Elements {
  std::byte* data = nullptr;
  size_t count = 0;
  DType dtype = DType::kFloat32;
};

struct CopyList {
  struct Entry {
    const std::byte* from;  // Null: zeros.
    std::byte* to;
    size_t count;
  };

  // Equal, or float32 and a 16-bit float.
  DType from = DType::kUint8;
  DType to = DType::kUint8;
  // Adds to the target, which must then be at least as wide as the source.
  bool add = false;
  // How much is written before the targets are read. The host does not cache what would not fit.
  size_t bytes_until_read = 0;
  std::vector<Entry> entries;
};

}  // namespace fusecomm
