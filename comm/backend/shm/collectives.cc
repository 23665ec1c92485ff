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

// A rank brings a summary of its counts to the barrier, and its pieces too if they fit: beside the
// summary, in the line that its peers poll anyway, or else in the slot.
Task Collectives::UnevenAllToAll(const Call& call, uint64_t sequence) {
  struct Summary {
    uint64_t balance;  // The hashes of what it sends, less those of what it expects.
    size_t longest;
    std::array<std::byte, 16> cells;
  };
  static_assert(sizeof(Summary) == sizeof(Slot::small_payload));
  const int me = group_.rank();
  const int size = group_.size();
  const Traffic traffic = TrafficOf(call);
  const size_t cell_count = exchange_.CellCount(layout_);
  Summary own{0, layout_.longest};
  for (int peer = 0; peer < size; ++peer) {
    own.balance += MixHash(MixHash(0, me * size + peer), call.counts[peer]) -
                   MixHash(MixHash(0, peer * size + me), call.recv_counts[peer]);
  }
  const size_t own_bytes = own.longest * cell_count;
  if (own_bytes <= kSlotBytes) {
    exchange_.Pack(
        traffic, 0, own.longest,
        own_bytes <= own.cells.size() ? own.cells.data() : group_.NextPayload(kSlotBytes));
  }
  std::memcpy(group_.NextPayload(sizeof(own)), &own, sizeof(own));
  co_await group_.Barrier(call, sequence);

  uint64_t balance = own.balance;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == me) continue;
    const auto& theirs = *reinterpret_cast<const Summary*>(group_.Payload(peer, sizeof(Summary)));
    balance += theirs.balance;
    layout_.longest = std::max(layout_.longest, theirs.longest);
    const bool is_beside = theirs.longest * cell_count <= theirs.cells.size();
    if (theirs.longest * cell_count <= kSlotBytes) {
      pieces_[peer] = (is_beside ? theirs.cells.data() : group_.Payload(peer, kSlotBytes)) +
                      CellIndex(peer, me) * theirs.longest;
    }
  }
  if (balance != 0) co_await FailOnCounts(call, sequence);
  if (layout_.longest * cell_count > kSlotBytes) {
    co_await exchange_.StreamAlone(traffic);
  } else {
    exchange_.TakeWhole(traffic, pieces_);
    if (own_bytes > sizeof(Summary)) group_.ClaimNextPayload(own_bytes);
  }
}

// All ranks have seen that the counts do not balance, and now show them to each other.
Task Collectives::FailOnCounts(const Call& call, uint64_t sequence) {
  const int size = group_.size();
  auto* const own = reinterpret_cast<size_t*>(group_.NextPayload(kSlotBytes));
  std::ranges::copy(call.recv_counts, std::ranges::copy(call.counts, own).out);
  co_await group_.Barrier(call, sequence);
  const auto rows_of = [&](int peer) {
    return reinterpret_cast<const size_t*>(group_.Payload(peer, kSlotBytes));
  };
  for (int sender = 0; sender < size; ++sender) {
    for (int receiver = 0; receiver < size; ++receiver) {
      const size_t sent = rows_of(sender)[receiver];
      const size_t expected = rows_of(receiver)[size + sender];
      if (sent != expected)
        co_await health_.Halt(
            DescribePairMismatch(call, sequence, sender, sent, receiver, expected));
    }
  }
}

}  // namespace fusecomm::shm
