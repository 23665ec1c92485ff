// Times and verifies training steps of one way of syncing a model's gradients.
#pragma once

#include <span>
#include <string>

#include "fusion/plan/plan.h"
#include "tools/measure/benchmark_group.h"

namespace fusecomm::tools {

struct SyncSetting {
  std::string name;
  fusecomm_sync_options options;
  bool tune = false;  // Rebuild with tuned buckets after the first step.
  int steps = 5;      // Timed, after one that is not.
  // A backward pass of this length is emulated by sleeping; each gradient takes a part of it in
  // proportion to its size.
  double backward_ms = 0;
};

struct SyncResult {
  size_t buckets = 0;
  size_t largest_bucket_bytes = 0;
  uint64_t collectives = 0;  // In a step.
  // From the start of the backward pass to the end of communication, on the slowest rank.
  Spread step_ms;
  Spread exposed_ms;          // The part of it after the backward pass.
  size_t wrong = 0;           // Elements, in all steps on all ranks.
  double relative_error = 0;  // Of the gradients, in the 2-norm.
  size_t wire_bytes = 0;      // What a host sends to the others in a step, on average.
};

// Collective.
SyncResult RunSync(const BenchmarkGroup& group, std::span<const Tensor> tensors,
                   const SyncSetting& setting);

}  // namespace fusecomm::tools
