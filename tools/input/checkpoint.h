// Reads a model's tensors from all that may hold them: files, an index of safetensors files, a
// folder.
#pragma once

#include <string>
#include <vector>

#include "tools/input/parameters.h"

namespace fusecomm::tools {

// In the order of `paths`. The files of an index or a folder come in the order of their names.
absl::StatusOr<StoredTensors> ReadCheckpoint(const std::vector<std::string>& paths);

}  // namespace fusecomm::tools
