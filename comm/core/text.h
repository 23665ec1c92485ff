// Wording that messages share.
#pragma once

#include <cstddef>
#include <span>
#include <string>

namespace fusecomm {

// "rank 1", "rank 1 and rank 3", ...; a long list ends with "and N more".
std::string NameRanks(std::span<const int> ranks);

// "512 B", "1.5 KiB", "32 MiB", ...
std::string FormatBytes(size_t bytes);

}  // namespace fusecomm
