// Reads a tensor list from a file of either kind.
#pragma once

#include <string>
#include <vector>

#include "fusion/plan/plan.h"

namespace fusecomm::tools {

// A table, or a .safetensors file of which only the header is read. "-" is standard input.
absl::StatusOr<std::vector<Tensor>> ReadTensorFile(const std::string& path);

}  // namespace fusecomm::tools
