#include "fusion/readiness.h"

#include <algorithm>

namespace fusecomm {

ReadinessTracker::ReadinessTracker(const Plan& plan, int micro_batches)
    : plan_(plan), micro_batches_(micro_batches), undelivered_(plan.buckets().size()) {
  OpenNextStep();
}

absl::Status ReadinessTracker::SetMicroBatches(int count) {
  if (count < 1) return Invalid("micro_batches is ", count, "; it must be at least 1");
  if (begun_) return Invalid("the number of micro-batches can change only between steps");
  micro_batches_ = count;
  return absl::OkStatus();
}

absl::Status ReadinessTracker::NextMicroBatch() {
  if (in_last_micro_batch()) {
    return Invalid("the step has only ", micro_batches_, " micro-batches; finish it instead");
  }
  begun_ = true;
  ++micro_batch_;
  return absl::OkStatus();
}

absl::Status ReadinessTracker::CheckLastMicroBatch() const {
  if (in_last_micro_batch()) return absl::OkStatus();
  return Invalid("the step is only in micro-batch ", micro_batch_ + 1, " of ", micro_batches_);
}

absl::StatusOr<bool> ReadinessTracker::Claim(size_t tensor) {
  const std::string& name = plan_.tensors()[tensor].name;
  if (claimed_in_[tensor] == micro_batch_) {
    return Invalid("the gradient of '", name, "' was marked ready twice in one micro-batch");
  }
  if (closed_) return Invalid("the gradient of '", name, "' comes after the end of its step");
  begun_ = true;
  usage_[tensor] = std::max(usage_[tensor], Usage::kProduced);
  return std::exchange(claimed_in_[tensor], micro_batch_) < 0;
}

void ReadinessTracker::Deliver(size_t tensor, Time now) {
  if (!in_last_micro_batch()) {
    arrivals_[tensor] = kEarlier;
    return;
  }
  --undelivered_[plan_.PlacementOf(tensor).bucket];
  const Time first = first_arrival_.value_or(now);
  first_arrival_ = first;
  // No two are equal, so that the times also give the order.
  latest_arrival_ = std::max(latest_arrival_ + 1, std::chrono::nanoseconds(now - first).count());
  arrivals_[tensor] = latest_arrival_;
}

absl::Status ReadinessTracker::MarkStale(size_t tensor) {
  if (!IsProduced(tensor))
    return Invalid("the gradient of '", plan_.tensors()[tensor].name, "' has not been marked");
  usage_[tensor] = Usage::kStale;
  return absl::OkStatus();
}

size_t ReadinessTracker::MissingFrom(size_t bucket) const {
  return *std::ranges::find_if(plan_.buckets()[bucket].tensors,
                               [this](size_t tensor) { return arrivals_[tensor] < 0; });
}

void ReadinessTracker::CloseStep() {
  closed_ = true;
  std::ranges::fill(undelivered_, 0);
  last_arrivals_ = arrivals_;
  last_usage_ = usage_;
}

void ReadinessTracker::OpenNextStep() {
  micro_batch_ = 0;
  begun_ = closed_ = false;
  claimed_in_.assign(plan_.tensors().size(), -1);
  arrivals_.assign(plan_.tensors().size(), kNever);
  usage_.assign(plan_.tensors().size(), Usage::kNone);
  first_arrival_.reset();
  latest_arrival_ = -1;
  for (size_t i = 0; i < undelivered_.size(); ++i)
    undelivered_[i] = plan_.buckets()[i].tensors.size();
}

}  // namespace fusecomm
