// A table of tensors with the columns name, shape and optionally dtype.
#pragma once

#include <string_view>
#include <vector>

#include "fusion/plan/plan.h"

namespace fusecomm::tools {

// `file_name` is for messages, which give the line at fault.
absl::StatusOr<std::vector<Tensor>> ParseTensorTable(std::string_view bytes,
                                                     std::string_view file_name);

}  // namespace fusecomm::tools
