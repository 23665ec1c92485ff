#include "fusion/gradient_sync.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "comm/core/layout.h"
#include "comm/groups/grid.h"
#include "comm/groups/groups.h"

namespace fusecomm {
namespace {

absl::Status SumAcross(Communicator& comm, double& value, std::string_view label) {
  return comm.Run(Call{.collective = Collective::kAllReduce,
                       .dtype = DType::kFloat64,
                       .in = &value,
                       .out = &value,
                       .count = 1,
                       .label = label});
}

}  // namespace

GradientSync::GradientSync(std::shared_ptr<Communicator> comm, Plan plan, SyncOptions options)
    : comm_(std::move(comm)),
      plan_(std::move(plan)),
      options_(std::move(options)),
      store_(plan_, options_, options_.Quantises(*comm_)),
      readiness_(plan_, options_.micro_batches),
      is_wanted_(plan_.buckets().size()),
      results_(plan_.buckets().size()) {}

absl::StatusOr<std::unique_ptr<GradientSync>> GradientSync::Create(
    std::shared_ptr<Communicator> comm, std::vector<Tensor> tensors, SyncOptions options) {
  FUSECOMM_ASSIGN_OR_RETURN(Plan plan, Plan::Create(std::move(tensors), options.plan));
  options.find_non_finite |= comm->settings().find_non_finite;
  FUSECOMM_RETURN_IF_ERROR(Validate(options, plan, comm->size()));
  FUSECOMM_RETURN_IF_ERROR(AgreeOnPlan(*comm, plan, SettingsToCompare(options)));
  std::unique_ptr<GradientSync> sync(
      new GradientSync(std::move(comm), std::move(plan), std::move(options)));
  FUSECOMM_RETURN_IF_ERROR(sync->SetUp());
  return sync;
}

absl::Status GradientSync::SetUp() {
  FUSECOMM_ASSIGN_OR_RETURN(memory_, comm_->Open(options_.location.memory));
  if (sharded() && options_.shard_group == nullptr) {
    FUSECOMM_ASSIGN_OR_RETURN(
        const Grid grid, Grid::Create({.dp = 0, .sharding = options_.plan.shards}, comm_->size()));
    const auto group = [&](Axis axis) {
      return CreateGridGroup(*comm_, grid, axis, comm_->settings().sharp);
    };
    FUSECOMM_ASSIGN_OR_RETURN(options_.shard_group, group(Axis::kSharding));
    FUSECOMM_ASSIGN_OR_RETURN(options_.replica_group, group(Axis::kReplica));
    // A rank that waits in them would not come to shrink.
    comm_->AddDependent(options_.shard_group);
    comm_->AddDependent(options_.replica_group);
  }
  const std::shared_ptr<Communicator>& reader = sharded() ? options_.shard_group : comm_;
  const bool quantises = options_.Quantises(*comm_);
  if (options_.with_gradients)
    FUSECOMM_RETURN_IF_ERROR(store_.Allocate(quantises ? comm_ : reader));
  if (quantises) {
    FUSECOMM_ASSIGN_OR_RETURN(quantisation_, Quantisation::Create(*comm_, plan_, options_));
  }
  if (sharded() && quantises) {
    FUSECOMM_ASSIGN_OR_RETURN(
        reducer_, MakeQuantisedShardsReducer(comm_, plan_, options_, store_, *quantisation_));
  } else if (sharded() && options_.with_gradients) {
    FUSECOMM_ASSIGN_OR_RETURN(reducer_, MakeShardedReducer(plan_, options_, store_));
  } else {
    reducer_ = MakeReplicatedReducer(*comm_, options_, store_, quantisation_.get());
  }
  if (options_.find_non_finite && options_.with_gradients) {
    FUSECOMM_ASSIGN_OR_RETURN(
        finder_, NonFiniteFinder::Create(*comm_, plan_, options_, store_, *reducer_, *memory_));
  }
  if (!options_.with_parameters) return absl::OkStatus();
  return parameters_.emplace(plan_, sharded() ? reader.get() : nullptr)
      .Allocate(reader, options_.location.memory);
}

absl::Status GradientSync::Drain() {
  std::vector<RequestPtr> pending;
  {
    const MutexLock lock(mutex_);
    pending.swap(in_flight_);
  }
  if (parameters_) std::ranges::copy(parameters_->requests(), std::back_inserter(pending));
  return DrainRequests(pending);
}

uint64_t GradientSync::collectives() const {
  const MutexLock lock(mutex_);
  return collectives_;
}

absl::Status GradientSync::CheckBound(size_t tensor) const {
  const Elements home = store_.HomeOf(tensor);
  if (home.data != nullptr || home.count == 0) return absl::OkStatus();
  return Invalid("no memory is bound for the gradient of '", plan_.tensors()[tensor].name, "'");
}

absl::Status GradientSync::CheckParameters() const {
  return parameters_ ? absl::OkStatus()
                     : Invalid("it holds no parameters; set the sharding option");
}

absl::StatusOr<Elements> GradientSync::View(size_t tensor) const {
  FUSECOMM_RETURN_IF_ERROR(plan_.CheckTensor(tensor));
  if (options_.bound) return Invalid("gradients in bound memory have no views");
  return store_.HomeOf(tensor);
}

absl::Status GradientSync::Bind(size_t tensor, void* data) {
  FUSECOMM_RETURN_IF_ERROR(plan_.CheckTensor(tensor));
  if (!options_.with_gradients) return Invalid("it holds only parameters");
  if (!options_.bound)
    return Invalid("the gradients live in the buckets; ask for bound memory at creation");
  const MutexLock lock(mutex_);
  if (is_wanted_[plan_.PlacementOf(tensor).bucket]) {
    return Invalid("the bucket of '", plan_.tensors()[tensor].name,
                   "' has started; bind it between steps");
  }
  store_.Bind(tensor, static_cast<std::byte*>(data));
  return absl::OkStatus();
}

absl::Status GradientSync::ZeroWhere(absl::FunctionRef<bool(size_t tensor)> wanted) {
  CopyList zeros;
  for (size_t tensor = 0; tensor < plan_.tensors().size(); ++tensor) {
    if (!wanted(tensor)) continue;
    FUSECOMM_RETURN_IF_ERROR(CheckBound(tensor));
    const Elements home = store_.HomeOf(tensor);
    zeros.entries.push_back({nullptr, home.data, home.count * ElementBytes(home.dtype)});
  }
  return zeros.entries.empty() ? absl::OkStatus() : memory_->Copy(zeros, options_.location.stream);
}

absl::Status GradientSync::Zero() {
  const MutexLock lock(mutex_);
  if (!wanted_.empty()) return Invalid("buckets have started; finish the step before zeroing");
  return ZeroWhere([](size_t) { return true; });
}

absl::Status GradientSync::SetMicroBatches(int count) {
  const MutexLock lock(mutex_);
  return readiness_.SetMicroBatches(count);
}

absl::Status GradientSync::NextMicroBatch() {
  const MutexLock lock(mutex_);
  return readiness_.NextMicroBatch();
}

absl::Status GradientSync::SetTokenCount(double tokens) {
  if (!std::isfinite(tokens) || tokens < 0) return Invalid("the token count is ", tokens);
  if (const MutexLock lock(mutex_); !wanted_.empty()) {
    return Invalid("buckets have started; give the token count before the last backward pass");
  }
  FUSECOMM_RETURN_IF_ERROR(SumAcross(*comm_, tokens, "fusecomm: tokens"));
  if (tokens == 0) return Invalid("no rank has any tokens, so there is no average");
  const MutexLock lock(mutex_);
  total_tokens_ = tokens;
  return absl::OkStatus();
}

Weighting GradientSync::CurrentWeighting() const {
  if (total_tokens_) return {.average = false, .scale = options_.scale / *total_tokens_};
  const bool divides = options_.average && !options_.sum_micro_batches;
  return {.average = options_.average,
          .scale = options_.scale / (divides ? readiness_.micro_batches() : 1)};
}

absl::Status GradientSync::MarkReady(size_t tensor) {
  FUSECOMM_RETURN_IF_ERROR(plan_.CheckTensor(tensor));
  const MutexLock lock(mutex_);
  FUSECOMM_RETURN_IF_ERROR(CheckBound(tensor));
  FUSECOMM_RETURN_IF_ERROR(readiness_.Claim(tensor).status());
  return Deliver(tensor);
}

absl::Status GradientSync::MarkStale(size_t tensor) {
  FUSECOMM_RETURN_IF_ERROR(plan_.CheckTensor(tensor));
  const MutexLock lock(mutex_);
  return readiness_.MarkStale(tensor);
}

absl::Status GradientSync::Add(size_t tensor, const void* gradient) {
  FUSECOMM_RETURN_IF_ERROR(plan_.CheckTensor(tensor));
  const Tensor& planned = plan_.tensors()[tensor];
  FUSECOMM_RETURN_IF_ERROR(ValidateBuffer("the gradient", gradient, planned.count, planned.dtype));
  const MutexLock lock(mutex_);
  FUSECOMM_RETURN_IF_ERROR(CheckBound(tensor));
  FUSECOMM_ASSIGN_OR_RETURN(const bool first, readiness_.Claim(tensor));
  const Elements home = store_.HomeOf(tensor);
  thread_local CopyList copy;  // Reused, so that a steady step does not allocate.
  copy.from = planned.dtype;
  copy.to = home.dtype;
  copy.add = !first;
  copy.bytes_until_read =
      plan_.buckets()[plan_.PlacementOf(tensor).bucket].count * ElementBytes(home.dtype);
  copy.entries.assign(1, {static_cast<const std::byte*>(gradient), home.data, home.count});
  FUSECOMM_RETURN_IF_ERROR(
      mutex_.Unlocked([this] { return memory_->Copy(copy, options_.location.stream); }));
  return Deliver(tensor);
}

absl::Status GradientSync::Deliver(size_t tensor) {
  readiness_.Deliver(tensor, Now());
  if (!options_.manual_start) WantFullBuckets();
  return StartWanted();
}

// In plan order, so that all ranks agree whatever order their gradients came in.
void GradientSync::WantFullBuckets() {
  for (size_t bucket = options_.manual_start ? 0 : wanted_.size();
       bucket < is_wanted_.size() && readiness_.IsFull(bucket); ++bucket) {
    if (!is_wanted_[bucket]) wanted_.push_back(bucket);
    is_wanted_[bucket] = true;
  }
}

absl::StatusOr<Reducer::Started> GradientSync::StartReducing(size_t bucket, Weighting weighting) {
  FUSECOMM_ASSIGN_OR_RETURN(NonFiniteWatcher* const watcher,
                            finder_ != nullptr ? finder_->Prepare(bucket) : nullptr);
  return reducer_->Start(bucket, weighting, watcher);
}

absl::Status GradientSync::StartWanted() {
  if (starting_ || started_ == wanted_.size()) return absl::OkStatus();
  starting_ = true;
  absl::Status status;
  while (status.ok() && started_ < wanted_.size()) {
    const size_t bucket = wanted_[started_];
    const Weighting weighting = CurrentWeighting();
    const auto started = mutex_.Unlocked([&] { return StartReducing(bucket, weighting); });
    status = started.status();
    if (!started.ok()) break;
    ++started_;
    for (const RequestPtr& request : {started->first_step, started->result}) {
      if (request == nullptr) continue;
      in_flight_.push_back(request);
      ++collectives_;
    }
    std::ranges::fill(std::span(results_).subspan(started->first_bucket, started->buckets),
                      started->result);
  }
  starting_ = false;
  done_starting_.notify_all();
  return status;
}

absl::StatusOr<bool> GradientSync::IsReady(size_t bucket) const {
  FUSECOMM_RETURN_IF_ERROR(plan_.CheckBucket(bucket));
  const MutexLock lock(mutex_);
  return readiness_.IsFull(bucket);
}

absl::Status GradientSync::StartBucket(size_t bucket) {
  FUSECOMM_RETURN_IF_ERROR(plan_.CheckBucket(bucket));
  if (!options_.manual_start)
    return Invalid("buckets start by themselves; ask for manual start at creation");
  const MutexLock lock(mutex_);
  if (is_wanted_[bucket]) return Invalid("bucket ", bucket, " has started already");
  if (!readiness_.IsFull(bucket)) {
    return Invalid("bucket ", bucket, " still lacks the gradient of '",
                   plan_.tensors()[readiness_.MissingFrom(bucket)].name, "'");
  }
  wanted_.push_back(bucket);
  is_wanted_[bucket] = true;
  return StartWanted();
}

absl::StatusOr<RequestPtr> GradientSync::BucketRequest(size_t bucket) const {
  FUSECOMM_RETURN_IF_ERROR(plan_.CheckBucket(bucket));
  const MutexLock lock(mutex_);
  return results_[bucket];
}

absl::Status GradientSync::Flush() {
  const MutexLock lock(mutex_);
  FUSECOMM_RETURN_IF_ERROR(readiness_.CheckLastMicroBatch());
  FUSECOMM_RETURN_IF_ERROR(ZeroWhere([this](size_t tensor) {
    mutex_.AssumeHeld();
    return !readiness_.IsProduced(tensor) && !is_wanted_[plan_.PlacementOf(tensor).bucket];
  }));
  readiness_.CloseStep();
  WantFullBuckets();
  while (starting_) done_starting_.wait(mutex_);
  return StartWanted();
}

absl::Status GradientSync::Finish() {
  FUSECOMM_RETURN_IF_ERROR(Flush());
  absl::Status status;
  const MutexLock lock(mutex_);
  for (size_t i = 0; i < in_flight_.size(); ++i) {
    const RequestPtr request = in_flight_[i];
    status.Update(mutex_.Unlocked([&] { return request->Await(options_.location.stream); }));
  }
  // Work on a device may go on, and must still be drained before the buckets are freed.
  std::erase_if(in_flight_, [](const RequestPtr& request) { return request->finished(); });
  readiness_.OpenNextStep();
  total_tokens_.reset();
  wanted_.clear();
  std::ranges::fill(results_, nullptr);
  is_wanted_.assign(is_wanted_.size(), false);
  started_ = 0;
  return status.ok() && finder_ != nullptr ? FindNonFinite() : status;
}

absl::Status GradientSync::FindNonFinite() {
  FUSECOMM_ASSIGN_OR_RETURN(non_finite_, mutex_.Unlocked([this] { return finder_->Conclude(); }));
  if (!non_finite_) return absl::OkStatus();
  const std::string message = non_finite_->message;
  const Logger& log = comm_->monitor().log;
  mutex_.Unlocked([&] { log(LogLevel::kWarning, message); });
  // A program without a log cannot show what the variable asks for.
  if (!log.function && comm_->settings().find_non_finite && comm_->rank() == 0)
    std::fprintf(stderr, "fusecomm: %s\n", message.c_str());
  return absl::OkStatus();
}

absl::StatusOr<std::optional<NonFinite>> GradientSync::LastNonFinite() const {
  if (finder_ == nullptr) return Invalid("ask for find_non_finite at creation");
  const MutexLock lock(mutex_);
  return non_finite_;
}

absl::Status GradientSync::Cancel() {
  const MutexLock lock(mutex_);
  if (!wanted_.empty()) return Invalid("buckets have started; the step can only be finished");
  readiness_.OpenNextStep();
  total_tokens_.reset();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int64_t>> GradientSync::LastArrivals() const {
  const MutexLock lock(mutex_);
  if (readiness_.last_arrivals().empty() || !wanted_.empty()) return Invalid("finish a step first");
  return readiness_.last_arrivals();
}

// The ranks that hold the same values each take a share of them, so every value counts once.
absl::StatusOr<double> GradientSync::Norm() {
  FUSECOMM_RETURN_IF_ERROR(LastArrivals().status());
  const Communicator& copies = sharded() ? *options_.replica_group : *comm_;
  std::vector<Elements> shares;
  for (size_t tensor = 0; tensor < plan_.tensors().size(); ++tensor) {
    const Elements result = reducer_->ResultOf(tensor);
    if (!IsFloat(result.dtype))
      return Invalid("'", plan_.tensors()[tensor].name, "' is not a float");
    const size_t element = ElementBytes(result.dtype);
    const Piece share = Piece{0, result.count * element}.Share(copies.rank(), copies.size());
    if (share.bytes > 0)
      shares.push_back({result.data + share.offset, share.bytes / element, result.dtype});
  }
  FUSECOMM_ASSIGN_OR_RETURN(double sum, memory_->SumOfSquares(shares, options_.location.stream));
  FUSECOMM_RETURN_IF_ERROR(SumAcross(*comm_, sum, "fusecomm: norm"));
  return std::sqrt(sum);
}

absl::StatusOr<std::vector<Usage>> GradientSync::UsageOnAnyRank() {
  FUSECOMM_RETURN_IF_ERROR(LastArrivals().status());
  std::vector<Usage> usage;
  {
    const MutexLock lock(mutex_);
    usage = readiness_.last_usage();
  }
  FUSECOMM_RETURN_IF_ERROR(comm_->Run(Call{.collective = Collective::kAllReduce,
                                           .op = Op::kMax,
                                           .in = usage.data(),
                                           .out = usage.data(),
                                           .count = usage.size(),
                                           .label = "fusecomm: unused gradients"}));
  return usage;
}

absl::Status GradientSync::CheckResiduals(size_t tensor, const float* of_partial,
                                          const float* of_sum) const {
  FUSECOMM_RETURN_IF_ERROR(plan_.CheckTensor(tensor));
  const size_t count = plan_.tensors()[tensor].count;
  FUSECOMM_RETURN_IF_ERROR(ValidateBuffer("of_partial", of_partial, count, DType::kFloat32));
  FUSECOMM_RETURN_IF_ERROR(ValidateBuffer("of_sum", of_sum, count, DType::kFloat32));
  const MutexLock lock(mutex_);
  return wanted_.empty() ? absl::OkStatus()
                         : Invalid("buckets have started; finish the step first");
}

absl::Status GradientSync::GetResiduals(size_t tensor, float* of_partial, float* of_sum) const {
  FUSECOMM_RETURN_IF_ERROR(CheckResiduals(tensor, of_partial, of_sum));
  for (float* values : {of_partial, of_sum}) std::fill_n(values, plan_.tensors()[tensor].count, 0);
  if (quantisation_ != nullptr) quantisation_->GetResiduals(tensor, of_partial, of_sum);
  return absl::OkStatus();
}

absl::Status GradientSync::SetResiduals(size_t tensor, const float* of_partial,
                                        const float* of_sum) {
  FUSECOMM_RETURN_IF_ERROR(CheckResiduals(tensor, of_partial, of_sum));
  const Tensor& planned = plan_.tensors()[tensor];
  for (const float* values : {of_partial, of_sum}) {
    if (!std::all_of(values, values + planned.count,
                     [](float each) { return std::isfinite(each); }))
      return Invalid("a residual of '", planned.name, "' is not finite");
  }
  if (quantisation_ != nullptr) quantisation_->SetResiduals(tensor, of_partial, of_sum);
  return absl::OkStatus();
}

absl::StatusOr<GradientSync::Shard> GradientSync::ShardOf(size_t tensor) const {
  FUSECOMM_RETURN_IF_ERROR(plan_.CheckTensor(tensor));
  const Plan::Slice slice = plan_.SliceOf(tensor, sharded() ? options_.shard_group->rank() : 0);
  return Shard{.slice = slice,
               .gradient = reducer_->ResultOf(tensor),
               .parameter = parameters_
                                ? parameters_->ViewOf(tensor) +
                                      slice.start * ElementBytes(plan_.tensors()[tensor].dtype)
                                : nullptr};
}

absl::StatusOr<std::byte*> GradientSync::ParameterView(size_t tensor) const {
  FUSECOMM_RETURN_IF_ERROR(plan_.CheckTensor(tensor));
  FUSECOMM_RETURN_IF_ERROR(CheckParameters());
  return parameters_->ViewOf(tensor);
}

absl::Status GradientSync::GatherParameters() {
  FUSECOMM_RETURN_IF_ERROR(CheckParameters());
  FUSECOMM_RETURN_IF_ERROR(parameters_->StartGathering(options_.location));
  const MutexLock lock(mutex_);
  collectives_ += parameters_->requests().size();
  return absl::OkStatus();
}

absl::StatusOr<RequestPtr> GradientSync::ParameterRequest(size_t bucket) const {
  FUSECOMM_RETURN_IF_ERROR(plan_.CheckBucket(bucket));
  FUSECOMM_RETURN_IF_ERROR(CheckParameters());
  return parameters_->requests().empty() ? nullptr : parameters_->requests()[bucket];
}

}  // namespace fusecomm
