#include "fusion/non_finite_finder.h"

#include <algorithm>
#include <map>

#include "comm/core/text.h"
#include "comm/core/wire.h"

namespace fusecomm {

absl::StatusOr<std::unique_ptr<NonFiniteFinder>> NonFiniteFinder::Create(
    Communicator& comm, const Plan& plan, const SyncOptions& options, const GradientStore& store,
    const Reducer& reducer, Memory& memory) {
  std::unique_ptr<NonFiniteFinder> finder(
      new NonFiniteFinder(comm, plan, options, store, reducer, memory));
  for (const Bucket& bucket : plan.buckets()) finder->buckets_.emplace_back(*finder, bucket);
  Communicator& summing =
      options.plan.shards > 1 && !options.Quantises(comm) ? *options.shard_group : comm;
  finder->summing_ranks_.resize(summing.size());
  const int own = comm.rank();
  FUSECOMM_RETURN_IF_ERROR(summing.Run(Call{.collective = Collective::kAllGather,
                                            .in = &own,
                                            .out = finder->summing_ranks_.data(),
                                            .count = sizeof(own),
                                            .label = "fusecomm: ranks"}));
  return finder;
}

size_t NonFiniteFinder::BucketWatcher::NoteInput(int rank, size_t element) {
  const Plan& plan = finder.plan_;
  const size_t tensor =
      *(std::ranges::upper_bound(bucket.tensors, element, {},
                                 [&](size_t each) { return plan.PlacementOf(each).offset; }) -
        1);
  culprits.emplace(finder.summing_ranks_[rank], tensor);
  return std::max(element + 1, plan.PlacementOf(tensor).offset + plan.tensors()[tensor].count);
}

bool NonFiniteFinder::IsWatched(const Bucket& bucket) const {
  return !comm_.BackendFor(options_.location.memory).on_stream() && IsFloat(bucket.dtype) &&
         bucket.count * ElementBytes(options_.WireDTypeOf(bucket)) > kLargestUnwatchedBytes;
}

absl::StatusOr<std::vector<size_t>> NonFiniteFinder::Search(const Bucket& bucket, Stage stage) {
  std::vector<size_t> found;
  if (!IsFloat(bucket.dtype)) return found;
  ranges_.clear();
  for (const size_t tensor : bucket.tensors)
    ranges_.push_back(stage == Stage::kGradient ? store_.HomeOf(tensor)
                                                : reducer_.ResultOf(tensor));
  FUSECOMM_ASSIGN_OR_RETURN(const bool all_finite,
                            memory_.AreFinite(ranges_, options_.location.stream));
  for (size_t i = 0; i < ranges_.size() && !all_finite; ++i) {
    FUSECOMM_ASSIGN_OR_RETURN(const bool finite,
                              memory_.AreFinite({&ranges_[i], 1}, options_.location.stream));
    if (!finite) found.push_back(bucket.tensors[i]);
  }
  return found;
}

absl::StatusOr<NonFiniteWatcher*> NonFiniteFinder::Prepare(size_t bucket) {
  BucketWatcher& watcher = buckets_[bucket];
  if (IsWatched(watcher.bucket)) return &watcher;
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<size_t> found,
                            Search(watcher.bucket, Stage::kGradient));
  for (const size_t tensor : found) watcher.culprits.emplace(comm_.rank(), tensor);
  return nullptr;
}

absl::StatusOr<std::optional<NonFinite>> NonFiniteFinder::Conclude() {
  // The sum among the replicas of a shard is not watched, and a quantised one by other ranks.
  const bool watches_result = options_.plan.shards == 1 ||
                              (options_.replica_group->size() == 1 && !options_.Quantises(comm_));
  std::set<Culprit> culprits;
  for (BucketWatcher& watcher : buckets_) {
    culprits.merge(std::exchange(watcher.culprits, {}));
    if (std::exchange(watcher.is_finite, true) && IsWatched(watcher.bucket) && watches_result)
      continue;
    FUSECOMM_ASSIGN_OR_RETURN(const std::vector<size_t> found,
                              Search(watcher.bucket, Stage::kResult));
    for (const size_t tensor : found) culprits.emplace(NonFinite::kOverflow, tensor);
  }
  uint8_t any = culprits.empty() ? 0 : 1;
  FUSECOMM_RETURN_IF_ERROR(comm_.Run(Call{.collective = Collective::kAllReduce,
                                          .op = Op::kOr,
                                          .in = &any,
                                          .out = &any,
                                          .count = 1,
                                          .label = "fusecomm: non-finite"}));
  if (any == 0) return std::nullopt;

  // Each rank's last tensor is enough: backward reaches it first, and the rest follow from it.
  WireWriter own;
  for (auto next = culprits.begin(); next != culprits.end();) {
    const auto [rank, tensor] = *next++;
    if (next == culprits.end() || next->first != rank) own.Number(rank).Number(tensor);
  }
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<std::string> all, GatherText(comm_, own.bytes()));
  for (const std::string& theirs : all) {
    for (WireReader reader(theirs); !reader.done();)
      culprits.insert(Culprit{static_cast<int>(reader.Number()), reader.Number()});
  }
  return Describe(culprits);
}

NonFinite NonFiniteFinder::Describe(const std::set<Culprit>& culprits) const {
  std::map<int, size_t> last_tensors;
  for (const auto& [rank, tensor] : culprits) last_tensors[rank] = tensor;
  if (last_tensors.size() > 1) last_tensors.erase(NonFinite::kOverflow);
  const auto [rank, tensor] = *last_tensors.begin();
  const std::string& name = plan_.tensors()[tensor].name;
  const bool narrowed = options_.wire_dtype == DType::kFloat16;
  if (rank == NonFinite::kOverflow) {
    return NonFinite{
        rank, tensor,
        absl::StrCat("the sum of the gradients of '", name, "' overflowed",
                     narrowed ? " float16 on the wire" : "", "; every rank's was finite")};
  }
  std::vector<int> others;
  for (const auto& [other, its_tensor] : last_tensors) {
    if (other != rank) others.push_back(other);
  }
  return NonFinite{
      rank, tensor,
      absl::StrCat("rank ", rank, "'s gradient of '", name, "' has a NaN or an infinity",
                   narrowed ? ", or a value too large for float16" : "",
                   others.empty() ? "" : "; so have gradients of ", NameRanks(others))};
}

}  // namespace fusecomm
