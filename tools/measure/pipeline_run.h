// Runs a pipeline on real ranks, times it, and verifies its gradients. Compute is a small real
// model plus a sleep, since ranks may outnumber the cores.
#pragma once

#include "pipeline/simulator.h"
#include "tools/measure/benchmark_group.h"

namespace fusecomm::tools {

struct PipelineSetting {
  pipeline::Costs ms;  // Its transfer time is emulated, on top of the link's own.
  size_t message_bytes = 0;
  int steps = 0;  // Timed, after one that is not.
};

struct PipelineResult {
  double step_ms = 0;
  double steady_idle_ms = 0;
  bool verified = false;
};

// All collective.
double MeasureLinkMs(const BenchmarkGroup& group, size_t message_bytes);
absl::StatusOr<PipelineResult> RunPipeline(const BenchmarkGroup& group,
                                           const pipeline::Program& program,
                                           const PipelineSetting& setting);

}  // namespace fusecomm::tools
