#include "tools/measure/benchmark_group.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "comm/os/clock.h"
#include "tools/measure/buffers.h"

namespace fusecomm::tools {

BenchmarkGroup::BenchmarkGroup(const fusecomm_comm_options& options, fusecomm_memory memory)
    : memory_(memory) {
  const Time start = Now();
  comm_ = cpp::Create(fusecomm_comm_create, &options);
  if (memory == FUSECOMM_DEVICE) OpenGpu(comm());
  startup_ms_ = ToSeconds(Now() - start) * 1e3;
  info_ = cpp::Get(fusecomm_comm_get_info, comm());
}

double BenchmarkGroup::Combine(double value, fusecomm_op op) const {
  cpp::Check(
      fusecomm_all_reduce(comm(), &value, &value, 1, FUSECOMM_FLOAT64, op, nullptr, nullptr));
  return value;
}

void BenchmarkGroup::ShowProgress(std::string_view text) const {
  if (is_first() && isatty(STDERR_FILENO) != 0) std::cerr << "\r\033[K" << text << std::flush;
}

Spread Spread::Of(std::vector<double> samples) {
  std::ranges::sort(samples);
  return {samples[samples.size() / 2], samples.front(), samples.back()};
}

}  // namespace fusecomm::tools
