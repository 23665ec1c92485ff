// How a GradientSync works. All ranks must choose alike, except for `manual_start` and the stream.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "comm/communicator.h"
#include "fusion/plan/plan.h"
#include "fusion/plan_agreement.h"

namespace fusecomm {

struct SyncOptions {
  PlanPolicy plan;
  std::optional<PlanPolicy> first_plan;  // If `plan` was rebuilt from another.
  BufferLocation location;
  bool average = true;  // Over ranks and micro-batches. Otherwise a sum.
  bool sum_micro_batches = false;
  double scale = 1;
  bool bound = false;         // Gradients stay in the caller's memory, instead of in the buckets.
  bool manual_start = false;  // The caller starts the buckets.
  int micro_batches = 1;
  std::optional<DType> wire_dtype;  // float32 buckets travel as this 16-bit float.
  bool int8_between_hosts = false;  // Or as blocks of that.
  bool error_feedback = true;
  bool with_parameters = false;  // Also holds the parameters, to gather them after a step.
  bool with_gradients = true;
  bool find_non_finite = false;

  // This rank's groups within the data-parallel one, if the caller has made them already.
  std::shared_ptr<Communicator> shard_group;
  std::shared_ptr<Communicator> replica_group;

  bool Quantises(const Communicator& comm) const {
    return int8_between_hosts && with_gradients && comm.topology().host_count() > 1;
  }
  DType WireDTypeOf(const Bucket& bucket) const {
    return bucket.dtype == DType::kFloat32 ? wire_dtype.value_or(bucket.dtype) : bucket.dtype;
  }
};

absl::Status Validate(const SyncOptions& options, const Plan& plan, int ranks);

std::vector<NamedSetting> SettingsToCompare(const SyncOptions& options);

}  // namespace fusecomm
