// The header of a .safetensors file: its length in eight bytes, and then that much JSON.
#pragma once

#include <string_view>

#include "tools/input/parameters.h"

namespace fusecomm::tools {

// The format's own limit.
inline constexpr size_t kMaxSafetensorsHeaderBytes = 100'000'000;

// The tensors of the JSON, in the order in which it lists them.
absl::StatusOr<StoredTensors> ParseSafetensorsHeader(std::string_view json);

}  // namespace fusecomm::tools
