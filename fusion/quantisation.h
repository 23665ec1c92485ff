// For int8 between hosts: cuts the buckets into stripes, and keeps the state of error feedback.
//
// Stripes and their owners follow from each tensor's name and size alone, so that neither the
// bucket size nor the order of the tensors changes a bit.
#pragma once

#include <vector>

#include "fusion/sync_options.h"

namespace fusecomm {

class Quantisation {
 public:
  // Collective. `plan` must outlive it.
  static absl::StatusOr<std::unique_ptr<Quantisation>> Create(Communicator& comm, const Plan& plan,
                                                              const SyncOptions& options);

  // Empty for a bucket that is not float32.
  std::span<const Stripe> StripesOf(size_t bucket) const { return stripes_[bucket]; }

  // Between steps. Each array has the tensor's size; elements with no state here are left alone.
  void GetResiduals(size_t tensor, float* of_partial, float* of_sum) const;
  void SetResiduals(size_t tensor, const float* of_partial, const float* of_sum);

 private:
  Quantisation(const Communicator& comm, const Plan& plan)
      : plan_(plan),
        holds_state_(comm.topology().LocalRankOf(comm.rank()) == 0),
        stripes_(plan.buckets().size()) {}

  std::span<const Stripe> StripesOfTensor(size_t tensor) const;

  const Plan& plan_;
  const bool holds_state_;  // A host's first rank does, though all work on it.
  std::vector<std::vector<Stripe>> stripes_;
  std::shared_ptr<std::byte> residuals_;
};

}  // namespace fusecomm
