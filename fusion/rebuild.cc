#include "fusion/rebuild.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "fusion/plan/exposed_time.h"

namespace fusecomm {
namespace {

// Tuned buckets stay below this, which bounds the staging memory of bound gradients.
constexpr size_t kLargestTunedBucketBytes = 256 * kMiB;

// Every rank gets the same numbers, and so makes the same choice from them.
absl::Status TakeLatest(Communicator& comm, std::span<int64_t> nanoseconds) {
  return comm.Run(Call{.collective = Collective::kAllReduce,
                       .dtype = DType::kInt64,
                       .op = Op::kMax,
                       .in = nanoseconds.data(),
                       .out = nanoseconds.data(),
                       .count = nanoseconds.size(),
                       .label = "fusecomm: timings"});
}

// The measured time of an all-reduce at a few sizes, joined by straight lines. One latency and one
// bandwidth would miss the steps where the algorithm or the cache changes.
class MeasuredCost {
 public:
  static absl::StatusOr<MeasuredCost> Measure(const std::shared_ptr<Communicator>& comm,
                                              const BufferLocation& location) {
    FUSECOMM_ASSIGN_OR_RETURN(const BucketMemory memory,
                              AllocateBuckets(comm, kSizes.back(), location.memory));
    MeasuredCost cost;
    for (size_t i = 0; i < kSizes.size(); ++i) {
      const Call probe{.collective = Collective::kAllReduce,
                       .dtype = DType::kFloat32,
                       .in = memory.get(),
                       .out = memory.get(),
                       .count = kSizes[i] / sizeof(float),
                       .label = "fusecomm: probe"};
      std::array<int64_t, 5> trials{};
      for (int64_t& trial : trials) {
        const Time start = Now();
        FUSECOMM_ASSIGN_OR_RETURN(const RequestPtr request,
                                  comm->Start(probe, {.location = location}));
        FUSECOMM_RETURN_IF_ERROR(request->Wait());
        trial = std::chrono::nanoseconds(Now() - start).count();
      }
      std::ranges::sort(trials);
      cost.nanoseconds_[i] = trials[trials.size() / 2];
    }
    FUSECOMM_RETURN_IF_ERROR(TakeLatest(*comm, cost.nanoseconds_));
    std::partial_sum(cost.nanoseconds_.begin(), cost.nanoseconds_.end(), cost.nanoseconds_.begin(),
                     [](int64_t a, int64_t b) { return std::max(a, b); });
    return cost;
  }

  double operator()(size_t bytes) const {
    // Small probes stay in the cache and real gradients do not, so no byte costs less than it does
    // in the largest probe.
    const auto latency = static_cast<double>(nanoseconds_.front());
    const double streamed = latency + (static_cast<double>(nanoseconds_.back()) - latency) *
                                          static_cast<double>(bytes) /
                                          static_cast<double>(kSizes.back());
    const size_t upper = std::ranges::upper_bound(kSizes, bytes) - kSizes.begin();
    if (upper == kSizes.size()) return streamed / 1e9;
    const double along = static_cast<double>(bytes - kSizes[upper - 1]) /
                         static_cast<double>(kSizes[upper] - kSizes[upper - 1]);
    return std::max(streamed, std::lerp(static_cast<double>(nanoseconds_[upper - 1]),
                                        static_cast<double>(nanoseconds_[upper]), along)) /
           1e9;
  }

 private:
  static constexpr std::array<size_t, 5> kSizes = {0, 256 * kKiB, 2 * kMiB, 8 * kMiB, 32 * kMiB};
  std::array<int64_t, kSizes.size()> nanoseconds_{};
};

absl::Status CopyParameters(GradientSync& from, GradientSync& to) {
  const Plan& plan = from.plan();
  CopyList copies;
  for (size_t i = 0; i < plan.tensors().size(); ++i) {
    const Tensor& tensor = plan.tensors()[i];
    copies.entries.push_back(
        {*from.ParameterView(i), *to.ParameterView(i), tensor.count * ElementBytes(tensor.dtype)});
  }
  return from.memory().Copy(copies, from.options().location.stream);
}

absl::Status CopyResiduals(GradientSync& from, GradientSync& to) {
  std::vector<float> both;
  for (size_t i = 0; i < from.plan().tensors().size(); ++i) {
    const size_t count = from.plan().tensors()[i].count;
    both.resize(2 * count);
    FUSECOMM_RETURN_IF_ERROR(from.GetResiduals(i, both.data(), both.data() + count));
    FUSECOMM_RETURN_IF_ERROR(to.SetResiduals(i, both.data(), both.data() + count));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<GradientSync>> Rebuild(GradientSync& sync, bool tune) {
  const Plan& plan = sync.plan();
  FUSECOMM_ASSIGN_OR_RETURN(std::vector<int64_t> arrivals, sync.LastArrivals());
  // A gradient that a rank lacks holds its bucket up until the step ends.
  const int64_t end = std::max<int64_t>(std::ranges::max(arrivals), 0);
  for (int64_t& arrival : arrivals) arrival = arrival < 0 ? end + 1 : arrival;
  FUSECOMM_RETURN_IF_ERROR(TakeLatest(*sync.comm(), arrivals));

  SyncOptions options = sync.options();
  options.first_plan = options.first_plan.value_or(options.plan);
  std::vector<size_t>& order = options.plan.order;
  order.resize(arrivals.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t tensor) { return arrivals[tensor]; });
  options.plan.cuts.clear();
  const bool quantises = options.Quantises(*sync.comm());

  if (tune) {
    FUSECOMM_ASSIGN_OR_RETURN(const MeasuredCost cost,
                              MeasuredCost::Measure(sync.comm(), options.location));
    std::vector<size_t> bytes;
    std::vector<double> seconds;
    for (const size_t tensor : order) {
      const Bucket& bucket = plan.buckets()[plan.PlacementOf(tensor).bucket];
      const size_t count = plan.tensors()[tensor].count;
      bytes.push_back(quantises && bucket.dtype == DType::kFloat32
                          ? QuantisedBytes(count)
                          : count * ElementBytes(options.WireDTypeOf(bucket)));
      seconds.push_back(static_cast<double>(arrivals[tensor]) / 1e9);
    }
    options.plan.cuts = BestCuts(bytes, seconds, cost);
    options.plan.bucket_bytes = kLargestTunedBucketBytes;
    options.plan.first_bucket_bytes = 0;
  }
  FUSECOMM_ASSIGN_OR_RETURN(std::unique_ptr<GradientSync> rebuilt,
                            GradientSync::Create(sync.comm(), plan.tensors(), options));
  if (quantises) FUSECOMM_RETURN_IF_ERROR(CopyResiduals(sync, *rebuilt));
  if (!options.with_parameters) return rebuilt;
  for (size_t bucket = 0; bucket < plan.buckets().size(); ++bucket) {
    FUSECOMM_ASSIGN_OR_RETURN(const RequestPtr gathering, sync.ParameterRequest(bucket));
    if (gathering != nullptr) FUSECOMM_RETURN_IF_ERROR(gathering->Wait());
  }
  FUSECOMM_RETURN_IF_ERROR(CopyParameters(sync, *rebuilt));
  return rebuilt;
}

absl::StatusOr<std::unique_ptr<GradientSync>> Move(GradientSync& sync,
                                                   std::shared_ptr<Communicator> comm,
                                                   std::optional<int> shards) {
  SyncOptions options = sync.options();
  options.plan = options.first_plan.value_or(options.plan);
  options.plan.shards = shards.value_or(options.plan.shards);
  options.first_plan = options.plan;
  while (!shards && comm->size() % options.plan.shards != 0) --options.plan.shards;
  options.shard_group = options.replica_group = nullptr;
  FUSECOMM_ASSIGN_OR_RETURN(std::unique_ptr<GradientSync> moved,
                            GradientSync::Create(std::move(comm), sync.plan().tensors(), options));
  sync.Drain().IgnoreError();
  if (options.with_parameters) FUSECOMM_RETURN_IF_ERROR(CopyParameters(sync, *moved));
  return moved;
}

}  // namespace fusecomm
