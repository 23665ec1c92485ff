// Reads a tensor list from a file of either kind.
#pragma once

#include <string>
#include <vector>

#include "tools/input/parameters.h"

namespace fusecomm::tools {

// A table, or a .safetensors file of which only the header is read. "-" is standard input.
absl::StatusOr<StoredTensors> ReadTensorFile(const std::string& path);

}  // namespace fusecomm::tools
