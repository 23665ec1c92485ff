// The page of `bench --html`: time and bandwidth by size, for several runs side by side.
#pragma once

#include <string>
#include <vector>

#include "tools/commands/bench_file.h"

namespace fusecomm::tools {

// Each has a colour of its own.
inline constexpr size_t kMostDrawnRuns = 10;

// One file that needs no network and no script.
std::string BenchPage(const std::vector<SavedRun>& runs);

}  // namespace fusecomm::tools
