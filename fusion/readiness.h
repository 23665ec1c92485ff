// The bookkeeping of one step: which gradients have been produced, and which buckets are full.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "comm/os/clock.h"
#include "fusion/plan/plan.h"

namespace fusecomm {

// Among ranks, the greatest counts.
enum class Usage : uint8_t { kNone, kProduced, kStale };

class ReadinessTracker {
 public:
  ReadinessTracker(const Plan& plan, int micro_batches);

  int micro_batches() const { return micro_batches_; }
  absl::Status SetMicroBatches(int count);
  absl::Status NextMicroBatch();
  absl::Status CheckLastMicroBatch() const;

  // A gradient is claimed before its data is written, and delivered afterwards. Claim returns
  // whether this is its first of the step.
  absl::StatusOr<bool> Claim(size_t tensor);
  void Deliver(size_t tensor, Time now);
  absl::Status MarkStale(size_t tensor);

  bool IsFull(size_t bucket) const { return undelivered_[bucket] == 0; }
  // One of the bucket's tensors that the last micro-batch has yet to produce.
  size_t MissingFrom(size_t bucket) const;
  bool IsProduced(size_t tensor) const { return claimed_in_[tensor] >= 0; }

  // Stops waiting for the missing gradients.
  void CloseStep();
  void OpenNextStep();

  // When each gradient of the last closed step was delivered, after the first, in nanoseconds.
  static constexpr int64_t kNever = -1;
  static constexpr int64_t kEarlier = -2;  // Only in an earlier micro-batch.
  const std::vector<int64_t>& last_arrivals() const { return last_arrivals_; }
  const std::vector<Usage>& last_usage() const { return last_usage_; }

 private:
  bool in_last_micro_batch() const { return micro_batch_ + 1 == micro_batches_; }

  const Plan& plan_;
  int micro_batches_;
  int micro_batch_ = 0;
  bool begun_ = false;
  bool closed_ = false;
  std::vector<int> claimed_in_;  // The latest micro-batch, or -1.
  std::vector<size_t> undelivered_;
  std::optional<Time> first_arrival_;
  int64_t latest_arrival_ = -1;
  std::vector<int64_t> arrivals_;
  std::vector<int64_t> last_arrivals_;
  std::vector<Usage> usage_;
  std::vector<Usage> last_usage_;
};

}  // namespace fusecomm
