#include "fusion/sync_options.h"

#include "absl/strings/str_format.h"

namespace fusecomm {

absl::Status Validate(const SyncOptions& options, const Plan& plan, int ranks) {
  const int shards = options.plan.shards;
  if (ranks % shards != 0) {
    return Invalid("sharding ", shards, " does not divide the ", ranks, " data-parallel ranks");
  }
  if ((options.shard_group == nullptr) != (options.replica_group == nullptr)) {
    return Invalid("give both the sharding group and the replica group, or neither");
  }
  if (options.shard_group != nullptr &&
      (options.shard_group->size() != shards || options.replica_group->size() != ranks / shards)) {
    return Invalid("the groups have ", options.shard_group->size(), " shards and ",
                   options.replica_group->size(), " replicas, but ", shards, " and ",
                   ranks / shards, " are needed");
  }
  if (!options.with_gradients && !options.with_parameters)
    return Invalid("parameters_only needs the option sharding");
  if (options.micro_batches < 1) {
    return Invalid("micro_batches is ", options.micro_batches, "; it must be at least 1");
  }
  if (options.wire_dtype && !IsHalf(*options.wire_dtype)) {
    return Invalid("float32 gradients can travel only as bfloat16, float16 or int8");
  }
  if (options.int8_between_hosts && options.location.memory != MemoryKind::kHost) {
    return Unsupported("the wire dtype int8 is for host memory; in ", Name(options.location.memory),
                       ", use bfloat16 or float16");
  }
  if (options.bound && options.plan.accumulate_in_float32) {
    return Invalid(
        "accumulating in float32 needs the gradients in the buckets, not in bound memory");
  }
  for (const Tensor& tensor : plan.tensors()) {
    absl::Status status = RequireArithmetic(tensor.dtype, "in a sync");
    status.Update(ValidateReduction(tensor.dtype, Op::kSum, options.scale));
    if (options.average && !IsFloat(tensor.dtype) && (shards > 1 || options.micro_batches > 1)) {
      status.Update(Invalid("integers cannot be averaged over shards or micro-batches"));
    }
    if (!status.ok()) return WithContext(absl::StrCat("tensor '", tensor.name, "'"), status);
  }
  return absl::OkStatus();
}

std::vector<NamedSetting> SettingsToCompare(const SyncOptions& options) {
  const auto yes_or_no = [](bool yes) { return std::string(yes ? "yes" : "no"); };
  return {
      {"the bucket size", absl::StrCat(options.plan.bucket_bytes)},
      {"the first bucket's size", absl::StrCat(options.plan.first_bucket_bytes)},
      {"sharding", absl::StrCat(options.plan.shards)},
      {"sharding by whole tensors", yes_or_no(options.plan.whole_tensors)},
      {"accumulating in float32", yes_or_no(options.plan.accumulate_in_float32)},
      {"the kind of memory", std::string(Name(options.location.memory))},
      {"averaging", yes_or_no(options.average)},
      {"summing micro-batches", yes_or_no(options.sum_micro_batches)},
      {"the scale", absl::StrFormat("%.17g", options.scale)},
      {"bound memory", yes_or_no(options.bound)},
      {"micro-batches", absl::StrCat(options.micro_batches)},
      {"the wire dtype", std::string(Name(options.int8_between_hosts
                                              ? DType::kInt8
                                              : options.wire_dtype.value_or(DType::kFloat32)))},
      {"error feedback", yes_or_no(options.error_feedback)},
      {"holding parameters", yes_or_no(options.with_parameters)},
      {"holding parameters only", yes_or_no(!options.with_gradients)},
      {"finding non-finite gradients", yes_or_no(options.find_non_finite)},
      {"giving the groups", yes_or_no(options.shard_group != nullptr)},
  };
}

}  // namespace fusecomm
