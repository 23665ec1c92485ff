#include "fusion/quantisation.h"

#include <algorithm>

namespace fusecomm {

absl::StatusOr<std::unique_ptr<Quantisation>> Quantisation::Create(Communicator& comm,
                                                                   const Plan& plan,
                                                                   const SyncOptions& options) {
  std::unique_ptr<Quantisation> made(new Quantisation(comm, plan));
  const Topology& topology = comm.topology();
  const int hosts = topology.host_count();
  const int host = topology.HostOf(comm.rank());
  size_t elements = 0;
  for (size_t bucket = 0; bucket < plan.buckets().size(); ++bucket) {
    if (plan.buckets()[bucket].dtype != DType::kFloat32) continue;
    for (const size_t index : plan.buckets()[bucket].tensors) {
      const Tensor& tensor = plan.tensors()[index];
      auto owner = static_cast<int32_t>(MixHash(0, tensor.name) % hosts);
      for (size_t at = 0; at < tensor.count; at += kStripeElements, owner = (owner + 1) % hosts) {
        const auto count = static_cast<uint32_t>(std::min(kStripeElements, tensor.count - at));
        made->stripes_[bucket].push_back({plan.PlacementOf(index).offset + at, count, owner});
        elements += hosts > 2 && owner == host ? 2 * count : count;
      }
    }
  }
  if (!options.error_feedback) return made;

  FUSECOMM_ASSIGN_OR_RETURN(made->residuals_,
                            comm.host_allocator().AllocateForHost(comm, elements * sizeof(float)));
  auto* next = reinterpret_cast<float*>(made->residuals_.get());
  for (std::vector<Stripe>& stripes : made->stripes_) {
    for (Stripe& stripe : stripes) {
      stripe.partial_residual = std::exchange(next, next + stripe.count);
      if (hosts > 2 && stripe.owner == host)
        stripe.sum_residual = std::exchange(next, next + stripe.count);
    }
  }
  return made;
}

std::span<const Stripe> Quantisation::StripesOfTensor(size_t tensor) const {
  const Placement& placement = plan_.PlacementOf(tensor);
  const std::vector<Stripe>& all = stripes_[placement.bucket];
  const auto from = [&](size_t offset) {
    return std::ranges::lower_bound(all, offset, {}, &Stripe::offset);
  };
  return {from(placement.offset), from(placement.offset + plan_.tensors()[tensor].count)};
}

void Quantisation::GetResiduals(size_t tensor, float* of_partial, float* of_sum) const {
  if (!holds_state_) return;
  for (const Stripe& stripe : StripesOfTensor(tensor)) {
    const size_t at = stripe.offset - plan_.PlacementOf(tensor).offset;
    if (stripe.partial_residual != nullptr)
      std::copy_n(stripe.partial_residual, stripe.count, of_partial + at);
    if (stripe.sum_residual != nullptr) std::copy_n(stripe.sum_residual, stripe.count, of_sum + at);
  }
}

void Quantisation::SetResiduals(size_t tensor, const float* of_partial, const float* of_sum) {
  if (!holds_state_) return;
  for (const Stripe& stripe : StripesOfTensor(tensor)) {
    const size_t at = stripe.offset - plan_.PlacementOf(tensor).offset;
    if (stripe.partial_residual != nullptr)
      std::copy_n(of_partial + at, stripe.count, stripe.partial_residual);
    if (stripe.sum_residual != nullptr) std::copy_n(of_sum + at, stripe.count, stripe.sum_residual);
  }
}

}  // namespace fusecomm
