#include "tools/measure/sync_run.h"

#include <cmath>
#include <map>
#include <thread>

#include "capi/sync.h"
#include "comm/os/clock.h"
#include "tools/measure/buffers.h"
#include "tools/measure/pattern.h"

namespace fusecomm::tools {
namespace {

class Trainer {
 public:
  Trainer(const BenchmarkGroup& group, std::span<const Tensor> tensors, const SyncSetting& setting)
      : group_(group), tensors_(tensors), setting_(setting), memory_(setting.options.memory) {
    std::vector<fusecomm_tensor> list;
    for (const Tensor& tensor : tensors) {
      list.push_back(
          {tensor.name.c_str(), tensor.count, static_cast<fusecomm_dtype>(tensor.dtype)});
      elements_ += tensor.count;
    }
    sync_ =
        cpp::Create(fusecomm_sync_create, group.comm(), list.data(), list.size(), &setting.options);
    for (const Tensor& tensor : tensors) {
      if (patterns_.contains(tensor.dtype)) continue;
      const bool exact = setting.options.wire_dtype == FUSECOMM_INT8 && group.info().hosts == 1;
      const DType wire = tensor.dtype == DType::kFloat32 && !exact
                             ? DType{setting.options.wire_dtype}
                             : tensor.dtype;
      patterns_.emplace(tensor.dtype,
                        Patterns{Pattern::OfRank(tensor.dtype, Op::kAvg, group.rank()),
                                 Pattern::OfReduction(tensor.dtype, Op::kAvg, group.size(), wire)});
    }
    FindGradients();
  }

  SyncResult Run() {
    SyncResult result;
    std::vector<double> step_ms;
    std::vector<double> exposed_ms;
    for (int step = setting_.tune ? -1 : 0; step <= setting_.steps; ++step) {
      group_.ShowProgress(absl::StrCat(
          setting_.name, ": ",
          step > 0 ? absl::StrCat("step ", step, " of ", setting_.steps) : "warming up"));
      const uint64_t collectives_before = fusecomm_sync_collectives(sync_.get());
      const Times times = Step();
      result.collectives = fusecomm_sync_collectives(sync_.get()) - collectives_before;
      if (step < 0) {
        sync_ = cpp::Create(fusecomm_sync_rebuild, sync_.get(), FUSECOMM_REBUILD_TUNE);
        FindGradients();
      } else if (step > 0) {
        step_ms.push_back(
            group_.Combine(ToSeconds(times.backward + times.exposed) * 1e3, FUSECOMM_MAX));
        exposed_ms.push_back(group_.Combine(ToSeconds(times.exposed) * 1e3, FUSECOMM_MAX));
      }
    }
    result.step_ms = Spread::Of(step_ms);
    result.exposed_ms = Spread::Of(exposed_ms);
    const auto total = [this](auto own) {
      return group_.Combine(static_cast<double>(own), FUSECOMM_SUM);
    };
    result.wrong = static_cast<size_t>(total(deviation_.wrong));
    const double reference = total(deviation_.squared_reference);
    result.relative_error = std::sqrt(total(deviation_.squared_error) / std::max(reference, 1.0));
    result.wire_bytes = static_cast<size_t>(total(wire_bytes_)) / group_.info().hosts;
    result.buckets = buckets();
    for (size_t bucket = 0; bucket < buckets(); ++bucket) {
      const size_t bytes =
          cpp::Get(fusecomm_plan_bucket, fusecomm_sync_plan(sync_.get()), bucket).bytes;
      result.largest_bucket_bytes = std::max(result.largest_bucket_bytes, bytes);
    }
    return result;
  }

 private:
  struct Patterns {
    Pattern own;
    Pattern average;
  };
  struct Times {
    Duration backward;
    Duration exposed;
  };

  size_t buckets() const { return fusecomm_plan_bucket_count(fusecomm_sync_plan(sync_.get())); }
  bool sharded() const { return setting_.options.sharding > 1; }
  // Differs from tensor to tensor and from step to step.
  size_t PhaseOf(size_t tensor) const { return tensor * 7919 + steps_taken_ * 104729; }
  const Patterns& PatternsOf(size_t tensor) const { return patterns_.at(tensors_[tensor].dtype); }

  uint64_t NetworkBytes() const {
    uint64_t bytes = 0;
    const GradientSync& sync = *sync_->sync;
    for (const auto& comm : {sync.comm(), sync.options().shard_group, sync.options().replica_group})
      bytes += comm == nullptr ? 0 : comm->network_bytes();
    return bytes;
  }

  void FindGradients() {
    gradients_.clear();
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (setting_.options.bound == 0) {
        gradients_.push_back(static_cast<std::byte*>(cpp::Get(fusecomm_sync_view, sync_.get(), i)));
        continue;
      }
      if (owned_.size() == i)
        owned_.push_back(AllocateBuffer(
            group_.comm(), tensors_[i].count * ElementBytes(tensors_[i].dtype), memory_, false));
      gradients_.push_back(owned_[i].get());
      cpp::Check(fusecomm_sync_bind(sync_.get(), i, gradients_[i]));
    }
  }

  Times Step() {
    ++steps_taken_;
    for (size_t i = 0; i < tensors_.size(); ++i)
      PatternsOf(i).own.Write(memory_, gradients_[i], PhaseOf(i), tensors_[i].count);
    group_.Barrier();
    const uint64_t sent_before = NetworkBytes();
    const Time start = Now();
    const Duration backward = FromSeconds(setting_.backward_ms / 1e3);
    size_t produced = 0;
    for (size_t i = tensors_.size(); i-- > 0;) {
      produced += tensors_[i].count;
      const double fraction =
          static_cast<double>(produced) / static_cast<double>(std::max<size_t>(elements_, 1));
      std::this_thread::sleep_until(start + backward * fraction);
      cpp::Check(fusecomm_sync_mark_ready(sync_.get(), i));
    }
    WaitForBuckets(fusecomm_sync_bucket_request);
    cpp::Check(fusecomm_sync_finish(sync_.get()));
    Times times{.backward = backward, .exposed = Now() - start - backward};
    wire_bytes_ = NetworkBytes() - sent_before;
    group_.Barrier();  // Checking must not take the core from a rank that is still being timed.
    CheckGradients();
    if (sharded()) times.exposed += UpdateParameters();
    return times;
  }

  void WaitForBuckets(decltype(fusecomm_sync_bucket_request) handle_of) {
    std::vector<fusecomm_request*> requests(buckets());
    for (size_t bucket = 0; bucket < buckets(); ++bucket)
      requests[bucket] = cpp::Get(handle_of, sync_.get(), bucket);
    cpp::Check(fusecomm_wait_all(requests.data(), requests.size()));
  }

  void CheckGradients() {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const fusecomm_shard shard = cpp::Get(fusecomm_sync_shard, sync_.get(), i);
      PatternsOf(i).average.Compare(memory_, static_cast<const std::byte*>(shard.gradient),
                                    PhaseOf(i) + shard.start, shard.count, deviation_);
    }
  }

  // Stands in for an optimizer: each rank writes its shard, and then all must have every shard.
  Duration UpdateParameters() {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const fusecomm_shard shard = cpp::Get(fusecomm_sync_shard, sync_.get(), i);
      PatternsOf(i).average.Write(memory_, static_cast<std::byte*>(shard.parameter),
                                  PhaseOf(i) + shard.start, shard.count);
    }
    group_.Barrier();
    const Time start = Now();
    cpp::Check(fusecomm_sync_gather_parameters(sync_.get()));
    WaitForBuckets(fusecomm_sync_parameter_request);
    const Duration taken = Now() - start;
    group_.Barrier();
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const auto* whole =
          static_cast<const std::byte*>(cpp::Get(fusecomm_sync_parameter_view, sync_.get(), i));
      deviation_.wrong +=
          PatternsOf(i).average.CountWrong(memory_, whole, PhaseOf(i), tensors_[i].count);
    }
    return taken;
  }

  const BenchmarkGroup& group_;
  std::span<const Tensor> tensors_;
  const SyncSetting& setting_;
  fusecomm_memory memory_;
  size_t elements_ = 0;
  std::map<DType, Patterns> patterns_;
  std::vector<std::shared_ptr<std::byte>> owned_;
  cpp::Sync sync_;
  std::vector<std::byte*> gradients_;
  size_t steps_taken_ = 0;
  Pattern::Deviation deviation_;
  uint64_t wire_bytes_ = 0;  // For the gradients of the last step.
};

}  // namespace

SyncResult RunSync(const BenchmarkGroup& group, std::span<const Tensor> tensors,
                   const SyncSetting& setting) {
  group.ShowProgress(absl::StrCat(setting.name, ": allocating"));
  return Trainer(group, tensors, setting).Run();
}

}  // namespace fusecomm::tools
