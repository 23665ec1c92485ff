#include "comm/backend/shm/one_shot.h"

#include <algorithm>

#include "comm/memory/host/copy.h"

namespace fusecomm::shm {
namespace {

size_t PartBytes(const Call& call, int rank) {
  return call.counts.empty() ? call.bytes() : call.counts[rank] * ElementBytes(call.dtype);
}

}  // namespace

bool OneShot::Sends(const Call& call) const {
  if (!IsRooted(call.collective)) return payload_bytes_ > 0;
  const bool to_root =
      call.collective == Collective::kReduce || call.collective == Collective::kGather;
  return (group_.rank() == call.root) != to_root;
}

const std::byte* OneShot::CellFrom(int sender) const {
  const size_t cell = personal_ ? CellIndex(sender, group_.rank()) : 0;
  return group_.Payload(sender, payload_bytes_) + cell * cell_bytes_;
}

const std::byte* OneShot::OwnCell(const Call& call) const {
  const std::byte* part = call.in_bytes();
  const bool has_parts = personal_ && (call.collective != Collective::kScatter || Sends(call));
  for (int rank = 0; has_parts && rank < group_.rank(); ++rank) part += PartBytes(call, rank);
  return part;
}

bool OneShot::Begin(const Call& call, uint64_t sequence) {
  // In an all-reduce every rank reads everything, which pays only while that is little.
  constexpr size_t kMostReadInAllReduce = 64 * kKiB;
  using enum Collective;
  const Collective collective = call.collective;
  const int me = group_.rank();
  const int size = group_.size();
  personal_ = collective == kReduceScatter || collective == kScatter || collective == kAllToAll;
  cell_bytes_ = !MovesData(collective) ? 0
                : call.counts.empty()  ? call.bytes()
                                       : std::ranges::max(call.counts) * ElementBytes(call.dtype);
  payload_bytes_ = cell_bytes_ * (personal_ ? std::max(size - 1, 1) : 1);
  if (payload_bytes_ > kSlotBytes || HasPairwiseCounts(collective) ||
      (collective == kAllReduce && payload_bytes_ * size > kMostReadInAllReduce)) {
    return false;
  }

  std::byte* const payload = group_.NextPayload(payload_bytes_);
  if (Sends(call) && !personal_) {
    kernels::Copy(payload, call.in_bytes(), PartBytes(call, me));
  } else if (Sends(call)) {
    const std::byte* part = call.in_bytes();
    for (int receiver = 0; receiver < size; part += PartBytes(call, receiver++)) {
      if (receiver == me) continue;
      kernels::Copy(payload + CellIndex(me, receiver) * cell_bytes_, part,
                    PartBytes(call, receiver));
    }
  }
  group_.Arrive(call, sequence);
  // Here, it overlaps the wait for the others.
  for (int sender = 0; sender < size; ++sender)
    sources_[sender] = sender == me ? OwnCell(call) : CellFrom(sender);
  if (Reduces(collective)) reduction_ = group_.ReductionOf(call);
  return true;
}

void OneShot::Finish(const Call& call) {
  using enum Collective;
  if (payload_bytes_ == 0) return;
  const Collective collective = call.collective;
  const int me = group_.rank();
  const int size = group_.size();
  if (collective == kBroadcast || collective == kScatter) {
    kernels::Copy(call.out_bytes(), sources_[call.root], cell_bytes_);
  } else if (IsRooted(collective) && me != call.root) {
    // Nothing comes to this rank.
  } else if (Reduces(collective)) {
    std::byte* const out = call.out_bytes();
    kernels::Reduce(reduction_, sources_, {&out, 1},
                    call.counts.empty() ? call.count : call.counts[me]);
  } else {
    std::byte* part = call.out_bytes();
    for (int sender = 0; sender < size; part += PartBytes(call, sender++)) {
      if (call.out_displacements != nullptr)
        part = call.out_bytes() + call.out_displacements[sender] * ElementBytes(call.dtype);
      kernels::Copy(part, sources_[sender], PartBytes(call, sender));
    }
  }
  if (Sends(call)) group_.ClaimNextPayload(payload_bytes_);
}

void OneShot::ReducePayloads(const kernels::Reduction& reduction, const std::byte* own,
                             std::byte* out, size_t count) {
  const size_t bytes = count * ElementBytes(reduction.dtype);
  for (int peer = 0; peer < group_.size(); ++peer) sources_[peer] = group_.Payload(peer, bytes);
  sources_[group_.rank()] = own;
  kernels::Reduce(reduction, sources_, {&out, 1}, count);
}

}  // namespace fusecomm::shm
