#include "comm/core/layout.h"

namespace fusecomm {
namespace {

// Lays the parts end to end unless they have `displacements`, and returns the longest.
size_t FillParts(const Call& call, std::span<const size_t> counts, std::vector<Piece>& parts,
                 const size_t* displacements = nullptr) {
  size_t offset = 0;
  size_t longest = 0;
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    const size_t bytes = counts.empty() ? call.bytes() : counts[rank] * ElementBytes(call.dtype);
    if (displacements != nullptr) offset = displacements[rank] * ElementBytes(call.dtype);
    parts[rank] = {offset, bytes};
    offset += bytes;
    longest = std::max(longest, bytes);
  }
  return longest;
}

}  // namespace

void Layout::Reset(int size, bool is_personal, size_t longest_bytes) {
  personal = is_personal;
  is_rooted = false;
  longest = longest_bytes;
  sends.assign(size, {});
  recvs.assign(size, {});
}

void Layout::Assign(const Call& call, int rank, int size) {
  const Piece whole{0, call.bytes()};
  Reset(size, /*is_personal=*/false, whole.bytes);
  is_rooted = IsRooted(call.collective);
  switch (call.collective) {
    case Collective::kReduceScatter:
      personal = true;
      longest = FillParts(call, call.counts, sends);
      break;
    case Collective::kReduce:
      sends[call.root] = whole;
      break;
    case Collective::kAllGather:
      longest = FillParts(call, call.counts, recvs, call.out_displacements);
      std::ranges::fill(sends, Piece{0, recvs[rank].bytes});
      break;
    case Collective::kBroadcast:
      if (rank == call.root) std::ranges::fill(sends, whole);
      recvs[call.root] = whole;
      break;
    case Collective::kGather:
      sends[call.root] = whole;
      if (rank == call.root) FillParts(call, {}, recvs);
      break;
    case Collective::kScatter:
      personal = true;
      if (rank == call.root) FillParts(call, {}, sends);
      recvs[call.root] = whole;
      break;
    default:
      personal = true;
      is_rooted = call.collective == Collective::kUnevenGather ||
                  call.collective == Collective::kUnevenScatter;
      longest = FillParts(call, call.counts, sends, call.in_displacements);
      FillParts(call, call.recv_counts, recvs, call.out_displacements);
  }
}

}  // namespace fusecomm
