#include "comm/backend/shm/collectives.h"

#include <algorithm>
#include <cstring>

namespace fusecomm::shm {
namespace {

size_t EndOf(const std::vector<Piece>& pieces) {
  size_t end = 0;
  for (const Piece& piece : pieces) end = std::max(end, piece.offset + piece.bytes);
  return end;
}

}  // namespace

Task Collectives::Run(const Call& call, uint64_t sequence) {
  // In shares the root passes over the data three times; alone, once for each rank.
  constexpr int kMostSummedByRoot = 3;
  if (one_shot_.Begin(call, sequence)) return FinishOneShot(call);
  if (call.collective == Collective::kAllReduce ||
      (call.collective == Collective::kReduce && group_.size() > kMostSummedByRoot)) {
    return all_reduce_.Run(call, sequence);
  }
  if (HasPairwiseCounts(call.collective)) return UnevenAllToAll(call, sequence);
  return AfterBarrier(call, sequence, TrafficOf(call));
}

Task Collectives::FinishOneShot(const Call& call) {
  co_await Until([this] { return group_.AllAgree(); });
  one_shot_.Finish(call);
}

Traffic Collectives::TrafficOf(const Call& call) {
  layout_.Assign(call, group_.rank(), group_.size());
  Traffic traffic{&layout_, call.in_bytes(), call.out_bytes()};
  if (Reduces(call.collective)) {
    traffic.reduction = group_.ReductionOf(call);
  }
  return traffic;
}

Task Collectives::AfterBarrier(const Call& call, uint64_t sequence, Traffic traffic) {
  // A rank that sends nothing shows through `out` that it has the allocation mapped.
  const size_t sent = EndOf(layout_.sends);
  const Arena::Location own =
      sent > 0 ? arena_.Locate(call.in, sent) : arena_.Locate(call.out, EndOf(layout_.recvs));
  std::memcpy(group_.NextPayload(sizeof(Place)), &own.place, sizeof(Place));
  co_await group_.Barrier(call, sequence);

  // Where this rank's piece lies in any sender's `in`.
  const size_t offset = call.collective == Collective::kScatter ? group_.rank() * layout_.longest
                        : layout_.personal ? layout_.sends[group_.rank()].offset
                                           : 0;
  bool all_mapped = own.place.allocation != 0;
  for (int peer = 0; peer < group_.size() && all_mapped; ++peer) {
    Place theirs;
    std::memcpy(&theirs, group_.Payload(peer, sizeof(Place)), sizeof(Place));
    all_mapped = theirs.allocation == own.place.allocation;
    if (!all_mapped) break;
    const absl::StatusOr<std::byte*> start = arena_.Reach(own, theirs);
    if (!start.ok()) co_await health_.Halt(group_.Blame(start.status()));
    pieces_[peer] = *start + offset;
  }
  Task rest =
      all_mapped ? exchange_.ReadDirectly(traffic, pieces_) : exchange_.StreamAlone(traffic);
  co_await rest;
}

// The payload is a summary, this rank's send counts and recv counts, and then its pieces if they
// fit. Only if the summaries do not balance does anyone read all the counts.
Task Collectives::UnevenAllToAll(const Call& call, uint64_t sequence) {
  struct Summary {
    uint64_t balance;  // The hashes of what it sends, less those of what it expects.
    size_t longest;
  };
  const int me = group_.rank();
  const int size = group_.size();
  const Traffic traffic = TrafficOf(call);
  const size_t row_bytes = size * sizeof(size_t);
  const size_t head_bytes = sizeof(Summary) + 2 * row_bytes;
  const size_t cell_bytes = (kSlotBytes - head_bytes) / exchange_.CellCount(layout_);
  Summary own{0, layout_.longest};
  for (int peer = 0; peer < size; ++peer) {
    own.balance += MixHash(MixHash(0, me * size + peer), call.counts[peer]) -
                   MixHash(MixHash(0, peer * size + me), call.recv_counts[peer]);
  }
  std::byte* const payload = group_.NextPayload(kSlotBytes);
  std::memcpy(payload, &own, sizeof(own));
  std::memcpy(payload + sizeof(own), call.counts.data(), row_bytes);
  std::memcpy(payload + sizeof(own) + row_bytes, call.recv_counts.data(), row_bytes);
  if (layout_.longest <= cell_bytes) exchange_.Pack(traffic, 0, cell_bytes, payload + head_bytes);
  co_await group_.Barrier(call, sequence);

  uint64_t balance = 0;
  for (int peer = 0; peer < size; ++peer) {
    Summary theirs = own;
    if (peer != me) std::memcpy(&theirs, group_.Payload(peer, kSlotBytes), sizeof(theirs));
    balance += theirs.balance;
    layout_.longest = std::max(layout_.longest, theirs.longest);
  }
  const auto rows_of = [&](int peer) {
    return reinterpret_cast<const size_t*>(group_.Payload(peer, kSlotBytes) + sizeof(Summary));
  };
  for (int sender = 0; sender < size && balance != 0; ++sender) {
    for (int receiver = 0; receiver < size; ++receiver) {
      const size_t sent = rows_of(sender)[receiver];
      const size_t expected = rows_of(receiver)[size + sender];
      if (sent != expected) {
        co_await health_.Halt(
            DescribePairMismatch(call, sequence, sender, sent, receiver, expected));
      }
    }
  }
  if (layout_.longest > cell_bytes) {
    co_await exchange_.StreamAlone(traffic);
  } else {
    exchange_.Unpack(traffic, 0, cell_bytes,
                     [&](int sender) { return group_.Payload(sender, kSlotBytes) + head_bytes; });
    group_.ClaimNextPayload(head_bytes + layout_.longest);
  }
}

}  // namespace fusecomm::shm
