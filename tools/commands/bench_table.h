// What `bench` prints: the columns of nccl-tests, and after them any others that were asked for.
#pragma once

#include "tools/commands/bench_flags.h"

namespace fusecomm::tools {

void PrintBenchHeader(const BenchFlags& flags, const BenchmarkGroup& group);
void PrintBenchRow(const BenchFlags& flags, const BenchRow& row);

}  // namespace fusecomm::tools
