// Finds out whose gradient made a step's result infinite or NaN. Large buckets in host memory are
// watched while they are summed, which costs no pass over them. Others are searched before and
// after.
#pragma once

#include <deque>
#include <set>
#include <string>
#include <vector>

#include "fusion/reducer.h"

namespace fusecomm {

struct NonFinite {
  static constexpr int kOverflow = -1;

  int rank;  // The lowest at fault, or kOverflow if every rank's gradients were finite.
  size_t tensor;
  std::string message;
};

class NonFiniteFinder {
 public:
  // Collective. Every argument must outlive the result.
  static absl::StatusOr<std::unique_ptr<NonFiniteFinder>> Create(
      Communicator& comm, const Plan& plan, const SyncOptions& options, const GradientStore& store,
      const Reducer& reducer, Memory& memory);

  // Just before a bucket starts. Returns who watches its sum, if anyone does.
  absl::StatusOr<NonFiniteWatcher*> Prepare(size_t bucket);
  // Collective, after the step's last bucket. The same on all ranks.
  absl::StatusOr<std::optional<NonFinite>> Conclude();

 private:
  using Culprit = std::pair<int, size_t>;  // A rank and a tensor.

  struct BucketWatcher final : NonFiniteWatcher {
    BucketWatcher(const NonFiniteFinder& its_finder, const Bucket& its_bucket)
        : finder(its_finder), bucket(its_bucket) {}
    void NoteResult() override { is_finite = false; }
    size_t NoteInput(int rank, size_t element) override;

    const NonFiniteFinder& finder;
    const Bucket& bucket;
    bool is_finite = true;
    std::set<Culprit> culprits;
  };

  NonFiniteFinder(Communicator& comm, const Plan& plan, const SyncOptions& options,
                  const GradientStore& store, const Reducer& reducer, Memory& memory)
      : comm_(comm),
        plan_(plan),
        options_(options),
        store_(store),
        reducer_(reducer),
        memory_(memory) {}

  bool IsWatched(const Bucket& bucket) const;
  enum class Stage : uint8_t { kGradient, kResult };
  absl::StatusOr<std::vector<size_t>> Search(const Bucket& bucket, Stage stage);
  NonFinite Describe(const std::set<Culprit>& culprits) const;

  Communicator& comm_;
  const Plan& plan_;
  const SyncOptions& options_;
  const GradientStore& store_;
  const Reducer& reducer_;
  Memory& memory_;
  std::vector<int> summing_ranks_;  // `comm_`'s numbers for the ranks that sum a bucket first.
  std::deque<BucketWatcher> buckets_;
  std::vector<Elements> ranges_;
};

}  // namespace fusecomm
