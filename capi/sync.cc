#include <cmath>

#include "capi/sync.h"
#include "comm/memory/cuda/gpu.h"
#include "comm/memory/host/memory.h"
#include "fusion/rebuild.h"

using namespace fusecomm;
using namespace fusecomm::capi;

namespace {

absl::StatusOr<std::vector<Tensor>> TensorsOf(const fusecomm_tensor* tensors, size_t count) {
  if (count > 0) FUSECOMM_REQUIRE(tensors);
  if (count > kMaxTensors)
    return Invalid("there are ", count, " tensors; the limit is ", kMaxTensors);
  std::vector<Tensor> list;
  list.reserve(count);
  for (const fusecomm_tensor& tensor : std::span(tensors, count)) {
    list.push_back({tensor.name != nullptr ? tensor.name : absl::StrCat(list.size()), tensor.count,
                    DType{tensor.dtype}});
  }
  return list;
}

absl::StatusOr<SyncOptions> OptionsOf(const fusecomm_sync_options* given) {
  FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_sync_options known, ReadSized(given));
  SyncOptions options{.plan = {.first_bucket_bytes = known.first_bucket_bytes,
                               .whole_tensors = known.whole_tensors != 0,
                               .accumulate_in_float32 = known.accumulate_in_float32 != 0},
                      .average = known.sum == 0,
                      .bound = known.bound != 0 || known.parameters_only != 0,
                      .manual_start = known.manual_start != 0,
                      .with_parameters = known.sharding != 0,
                      .with_gradients = known.parameters_only == 0,
                      .find_non_finite = known.find_non_finite != 0};
  FUSECOMM_ASSIGN_OR_RETURN(options.location, LocationOf(known.memory, known.stream));
  if (known.bucket_bytes != 0) options.plan.bucket_bytes = known.bucket_bytes;
  if (known.sharding != 0) options.plan.shards = known.sharding;
  if (known.scale != 0) options.scale = known.scale;
  if (known.micro_batches != 0) options.micro_batches = known.micro_batches;
  options.sum_micro_batches = known.sum_micro_batches != 0;
  options.int8_between_hosts = known.wire_dtype == FUSECOMM_INT8;
  options.error_feedback = known.no_error_feedback == 0;
  if (known.wire_dtype != FUSECOMM_FLOAT32 && !options.int8_between_hosts)
    options.wire_dtype = DType{known.wire_dtype};
  if (known.sharding_comm != nullptr) options.shard_group = known.sharding_comm->comm;
  if (known.replica_comm != nullptr) options.replica_group = known.replica_comm->comm;
  return options;
}

absl::Status HandOut(absl::StatusOr<std::unique_ptr<GradientSync>> created, fusecomm_sync** sync) {
  if (created.ok()) {
    const Plan* plan = &(*created)->plan();
    *sync = new fusecomm_sync{std::exchange(*created, {}), {.plan = plan}};
  }
  return created.status();
}

template <typename Body>
fusecomm_status WithSync(fusecomm_sync* sync, Body body) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(sync);
    FUSECOMM_RETURN_IF_ERROR(sync->sync->comm()->CheckProcess());
    return body(*sync->sync);
  });
}

fusecomm_status MoveSync(fusecomm_sync* sync, fusecomm_comm* comm, std::optional<int> sharding,
                         fusecomm_sync** moved) {
  return WithSync(sync, [&](GradientSync& self) {
    FUSECOMM_REQUIRE(moved);
    *moved = nullptr;
    FUSECOMM_REQUIRE(comm);
    FUSECOMM_RETURN_IF_ERROR(comm->comm->CheckProcess());
    if (sharding && !self.options().with_parameters)
      return Invalid("the sync was created without `sharding`");
    return HandOut(Move(self, comm->comm, sharding), moved);
  });
}

}  // namespace

fusecomm_status fusecomm_plan_create(const fusecomm_tensor* tensors, size_t count,
                                     const fusecomm_sync_options* options, fusecomm_plan** plan) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(plan);
    *plan = nullptr;
    FUSECOMM_ASSIGN_OR_RETURN(std::vector<Tensor> list, TensorsOf(tensors, count));
    FUSECOMM_ASSIGN_OR_RETURN(const SyncOptions known, OptionsOf(options));
    FUSECOMM_ASSIGN_OR_RETURN(Plan made, Plan::Create(std::move(list), known.plan));
    auto owned = std::make_unique<Plan>(std::move(made));
    *plan = new fusecomm_plan{owned.get(), std::move(owned)};
    return absl::OkStatus();
  });
}

void fusecomm_plan_destroy(fusecomm_plan* plan) { delete plan; }

size_t fusecomm_plan_bucket_count(const fusecomm_plan* plan) {
  return plan == nullptr ? 0 : plan->plan->buckets().size();
}

fusecomm_status fusecomm_plan_bucket(const fusecomm_plan* plan, size_t bucket,
                                     fusecomm_bucket_info* info) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(plan);
    FUSECOMM_RETURN_IF_ERROR(plan->plan->CheckBucket(bucket));
    const Bucket& planned = plan->plan->buckets()[bucket];
    return WriteSized({.bytes = planned.bytes(),
                       .tensors = planned.tensors.data(),
                       .tensor_count = planned.tensors.size(),
                       .dtype = static_cast<fusecomm_dtype>(planned.dtype)},
                      info);
  });
}

fusecomm_status fusecomm_plan_locate(const fusecomm_plan* plan, size_t tensor, size_t* bucket,
                                     size_t* offset) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(plan);
    FUSECOMM_RETURN_IF_ERROR(plan->plan->CheckTensor(tensor));
    if (bucket != nullptr) *bucket = plan->plan->PlacementOf(tensor).bucket;
    if (offset != nullptr) *offset = plan->plan->PlacementOf(tensor).offset;
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_sync_create(fusecomm_comm* comm, const fusecomm_tensor* tensors,
                                     size_t count, const fusecomm_sync_options* options,
                                     fusecomm_sync** sync) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(sync);
    *sync = nullptr;
    FUSECOMM_REQUIRE(comm);
    FUSECOMM_RETURN_IF_ERROR(comm->comm->CheckProcess());
    FUSECOMM_ASSIGN_OR_RETURN(std::vector<Tensor> list, TensorsOf(tensors, count));
    FUSECOMM_ASSIGN_OR_RETURN(SyncOptions known, OptionsOf(options));
    return HandOut(GradientSync::Create(comm->comm, std::move(list), std::move(known)), sync);
  });
}

fusecomm_status fusecomm_sync_destroy(fusecomm_sync* sync) {
  return DestroyHandle(sync, sync != nullptr && sync->sync->comm()->inherited(),
                       [&] { return sync->sync->Drain(); });
}

const fusecomm_plan* fusecomm_sync_plan(const fusecomm_sync* sync) {
  return sync == nullptr ? nullptr : &sync->plan;
}

uint64_t fusecomm_sync_collectives(const fusecomm_sync* sync) {
  return sync == nullptr || sync->sync->comm()->inherited() ? 0 : sync->sync->collectives();
}

fusecomm_status fusecomm_sync_view(fusecomm_sync* sync, size_t tensor, void** data) {
  return WithSync(sync, [&](GradientSync& self) {
    FUSECOMM_REQUIRE(data);
    FUSECOMM_ASSIGN_OR_RETURN(const Elements view, self.View(tensor));
    *data = view.data;
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_sync_bind(fusecomm_sync* sync, size_t tensor, void* data) {
  return WithSync(sync, [&](GradientSync& self) { return self.Bind(tensor, data); });
}

fusecomm_status fusecomm_sync_zero(fusecomm_sync* sync) {
  return WithSync(sync, std::mem_fn(&GradientSync::Zero));
}

fusecomm_status fusecomm_sync_mark_ready(fusecomm_sync* sync, size_t tensor) {
  return WithSync(sync, [&](GradientSync& self) { return self.MarkReady(tensor); });
}

fusecomm_status fusecomm_sync_add(fusecomm_sync* sync, size_t tensor, const void* gradient) {
  return WithSync(sync, [&](GradientSync& self) { return self.Add(tensor, gradient); });
}

fusecomm_status fusecomm_sync_mark_stale(fusecomm_sync* sync, size_t tensor) {
  return WithSync(sync, [&](GradientSync& self) { return self.MarkStale(tensor); });
}

fusecomm_status fusecomm_accumulate(const void* gradient, float* sum, size_t count,
                                    fusecomm_dtype dtype, int is_first, int gpu, void* stream) {
  return Guarded([&] {
    const DType given{dtype};
    if (given != DType::kFloat32 && !IsHalf(given))
      return Invalid("only float32 and 16-bit floats can be accumulated in float32");
    FUSECOMM_RETURN_IF_ERROR(ValidateBuffer("the gradient", gradient, count, given));
    FUSECOMM_RETURN_IF_ERROR(ValidateBuffer("the sum", sum, count, DType::kFloat32));
    if (gpu < 0) return Invalid("gpu is ", gpu, "; it must be 0 or FUSECOMM_GPU(n)");
    const Memory* memory = &HostMemory();
    if (gpu > 0) {
      FUSECOMM_ASSIGN_OR_RETURN(memory, cuda::Gpu::Get(gpu - FUSECOMM_GPU(0)));
    }
    return memory->Copy({.from = given,
                         .to = DType::kFloat32,
                         .add = is_first == 0,
                         .entries = {{static_cast<const std::byte*>(gradient),
                                      reinterpret_cast<std::byte*>(sum), count}}},
                        stream);
  });
}

fusecomm_status fusecomm_sync_next_micro_batch(fusecomm_sync* sync) {
  return WithSync(sync, std::mem_fn(&GradientSync::NextMicroBatch));
}

fusecomm_status fusecomm_sync_cancel(fusecomm_sync* sync) {
  return WithSync(sync, [](GradientSync& self) { return self.Cancel(); });
}

fusecomm_status fusecomm_sync_set_stream(fusecomm_sync* sync, void* stream) {
  return WithSync(sync, [&](GradientSync& self) {
    self.SetStream(stream);
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_sync_set_micro_batches(fusecomm_sync* sync, int count) {
  return WithSync(sync, [&](GradientSync& self) { return self.SetMicroBatches(count); });
}

fusecomm_status fusecomm_sync_set_token_count(fusecomm_sync* sync, double tokens) {
  return WithSync(sync, [&](GradientSync& self) { return self.SetTokenCount(tokens); });
}

fusecomm_status fusecomm_sync_bucket_ready(fusecomm_sync* sync, size_t bucket, int* ready) {
  return WithSync(sync, [&](GradientSync& self) {
    FUSECOMM_REQUIRE(ready);
    FUSECOMM_ASSIGN_OR_RETURN(*ready, self.IsReady(bucket));
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_sync_start_bucket(fusecomm_sync* sync, size_t bucket) {
  return WithSync(sync, [&](GradientSync& self) { return self.StartBucket(bucket); });
}

fusecomm_status fusecomm_sync_bucket_request(fusecomm_sync* sync, size_t bucket,
                                             fusecomm_request** request) {
  return WithSync(sync, [&](GradientSync& self) {
    FUSECOMM_REQUIRE(request);
    *request = nullptr;
    return capi::HandOut(self.BucketRequest(bucket), request);
  });
}

fusecomm_status fusecomm_sync_flush(fusecomm_sync* sync) {
  return WithSync(sync, std::mem_fn(&GradientSync::Flush));
}

fusecomm_status fusecomm_sync_finish(fusecomm_sync* sync) {
  return WithSync(sync, std::mem_fn(&GradientSync::Finish));
}

fusecomm_status fusecomm_sync_non_finite(fusecomm_sync* sync, fusecomm_non_finite* non_finite) {
  return WithSync(sync, [&](GradientSync& self) {
    FUSECOMM_ASSIGN_OR_RETURN(const std::optional<NonFinite> last, self.LastNonFinite());
    thread_local NonFinite kept;
    kept = last.value_or(NonFinite{});
    return WriteSized({.found = last ? 1 : 0,
                       .rank = kept.rank,
                       .tensor = kept.tensor,
                       .message = kept.message.c_str()},
                      non_finite);
  });
}

fusecomm_status fusecomm_sync_norm(fusecomm_sync* sync, double* norm, int* non_finite) {
  return WithSync(sync, [&](GradientSync& self) {
    FUSECOMM_ASSIGN_OR_RETURN(const double value, self.Norm());
    if (norm != nullptr) *norm = value;
    if (non_finite != nullptr) *non_finite = std::isfinite(value) ? 0 : 1;
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_sync_unused(fusecomm_sync* sync, uint8_t* unused) {
  return WithSync(sync, [&](GradientSync& self) {
    FUSECOMM_REQUIRE(unused);
    FUSECOMM_ASSIGN_OR_RETURN(const std::vector<Usage> usage, self.UsageOnAnyRank());
    std::ranges::transform(usage, unused, [](Usage each) -> uint8_t {
      if (each == Usage::kStale) return FUSECOMM_GRADIENT_STALE;
      return each == Usage::kNone ? FUSECOMM_GRADIENT_UNUSED : FUSECOMM_GRADIENT_USED;
    });
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_sync_rebuild(fusecomm_sync* sync, fusecomm_rebuild how,
                                      fusecomm_sync** rebuilt) {
  return WithSync(sync, [&](GradientSync& self) {
    FUSECOMM_REQUIRE(rebuilt);
    *rebuilt = nullptr;
    if (how != FUSECOMM_REBUILD_ORDER && how != FUSECOMM_REBUILD_TUNE) {
      return Invalid(how, " is not one of the FUSECOMM_REBUILD_* values");
    }
    return HandOut(Rebuild(self, how == FUSECOMM_REBUILD_TUNE), rebuilt);
  });
}

fusecomm_status fusecomm_sync_move(fusecomm_sync* sync, fusecomm_comm* comm,
                                   fusecomm_sync** moved) {
  return MoveSync(sync, comm, std::nullopt, moved);
}

fusecomm_status fusecomm_sync_reshard(fusecomm_sync* sync, fusecomm_comm* comm, int sharding,
                                      fusecomm_sync** moved) {
  return MoveSync(sync, comm, sharding, moved);
}

fusecomm_status fusecomm_sync_get_residuals(fusecomm_sync* sync, size_t tensor, float* of_partial,
                                            float* of_sum) {
  return WithSync(
      sync, [&](GradientSync& self) { return self.GetResiduals(tensor, of_partial, of_sum); });
}

fusecomm_status fusecomm_sync_set_residuals(fusecomm_sync* sync, size_t tensor,
                                            const float* of_partial, const float* of_sum) {
  return WithSync(
      sync, [&](GradientSync& self) { return self.SetResiduals(tensor, of_partial, of_sum); });
}

fusecomm_status fusecomm_sync_shard(fusecomm_sync* sync, size_t tensor, fusecomm_shard* shard) {
  return WithSync(sync, [&](GradientSync& self) {
    FUSECOMM_ASSIGN_OR_RETURN(const GradientSync::Shard own, self.ShardOf(tensor));
    return WriteSized({.start = own.slice.start,
                       .count = own.slice.count,
                       .gradient = own.gradient.data,
                       .parameter = own.parameter},
                      shard);
  });
}

fusecomm_status fusecomm_sync_parameter_view(fusecomm_sync* sync, size_t tensor, void** data) {
  return WithSync(sync, [&](GradientSync& self) {
    FUSECOMM_REQUIRE(data);
    FUSECOMM_ASSIGN_OR_RETURN(*data, self.ParameterView(tensor));
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_sync_gather_parameters(fusecomm_sync* sync) {
  return WithSync(sync, std::mem_fn(&GradientSync::GatherParameters));
}

fusecomm_status fusecomm_sync_parameter_request(fusecomm_sync* sync, size_t bucket,
                                                fusecomm_request** request) {
  return WithSync(sync, [&](GradientSync& self) {
    FUSECOMM_REQUIRE(request);
    *request = nullptr;
    FUSECOMM_ASSIGN_OR_RETURN(RequestPtr gathering, self.ParameterRequest(bucket));
    if (gathering == nullptr) gathering = Promise::Resolved(self.comm()->runtime()->engine());
    return capi::HandOut(gathering, request);
  });
}
