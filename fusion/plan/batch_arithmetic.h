// global batch = micro-batch x accumulation steps x data-parallel ranks, and what follows from it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "comm/os/status.h"

namespace fusecomm {

// 0 means "not given". Batches are in samples unless their name says tokens.
struct BatchQuestion {
  int64_t dp = 0;
  int64_t world_size = 0;  // With tp and pp, instead of dp.
  int64_t tp = 0;
  int64_t pp = 0;
  int64_t global_batch = 0;
  int64_t global_batch_tokens = 0;
  int64_t micro_batch = 0;
  int64_t accumulation = 0;
  int64_t sequence_length = 0;
  int64_t dataset_samples = 0;
  int64_t dataset_tokens = 0;
  int64_t epochs = 0;
  int64_t token_budget = 0;
};

// 0 where the question does not determine a value. Iterations are those of one rank.
struct BatchAnswer {
  int64_t dp = 0;
  int64_t global_batch = 0;
  int64_t micro_batch = 0;
  int64_t accumulation = 0;
  int64_t global_batch_tokens = 0;
  int64_t steps_per_epoch = 0;
  int64_t iterations_per_epoch = 0;
  int64_t samples_left_per_epoch = 0;  // Too few for another step.
  int64_t steps = 0;
  int64_t iterations = 0;
  int64_t tokens_left = 0;  // Of the budget.
  std::vector<std::string> working;
};

// Refuses what does not divide, contradicts itself or overflows, with the nearest values that work.
absl::StatusOr<BatchAnswer> SolveBatch(const BatchQuestion& question);

}  // namespace fusecomm
