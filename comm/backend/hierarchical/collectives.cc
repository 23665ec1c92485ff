#include "comm/backend/hierarchical/collectives.h"

#include <algorithm>

#include "comm/backend/hierarchical/integer_average.h"
#include "comm/core/signature.h"
#include "comm/memory/host/copy.h"

namespace fusecomm::hierarchical {

Task Collectives::Run(const Call& call, uint64_t sequence) {
  const Collective collective = call.collective;
  if (!MovesData(collective)) return signatures_.Run(call, sequence);
  if (HasPairwiseCounts(collective)) return UnevenAllToAll(call, sequence);
  if (Reduces(collective) && call.op == Op::kAvg && !IsFloat(call.dtype) && !IsComplex(call.dtype))
      [[unlikely]]
    return AverageIntegers(call, sequence);
  if (collective == Collective::kAllReduce) {
    if (call.bytes() > signatures_.capacity() || !call.stripes.empty())
      return Large(call, sequence);
    return signatures_.Run(call, sequence, hierarchy_.LevelsOf(call), call.in_bytes(),
                           call.out_bytes(), call.count);
  }

  Layout& layout = workspace_.layout;
  layout.Assign(call, hierarchy_.rank, hierarchy_.size());
  if (Reduces(collective)) {
    const Piece last =
        collective == Collective::kReduce ? layout.sends[call.root] : layout.sends.back();
    const size_t bytes = last.offset + last.bytes;
    return bytes <= shm::kSlotBytes ? SmallReduceParts(call, sequence, bytes)
                                    : Large(call, sequence);
  }
  const bool one_sender =
      collective == Collective::kBroadcast || collective == Collective::kScatter;
  const size_t rows = one_sender ? 1 : hierarchy_.size();
  const size_t columns = layout.personal ? hierarchy_.size() : 1;
  return layout.longest <= shm::kSlotBytes / rows / columns
             ? SmallMove(call, sequence, rows, columns)
             : Large(call, sequence);
}

// All-reduces everything, and keeps this rank's part.
Task Collectives::SmallReduceParts(const Call& call, uint64_t sequence, size_t bytes) {
  co_await signatures_.Run(call, sequence, hierarchy_.LevelsOf(call), call.in_bytes(),
                           table_.data(), bytes / ElementBytes(call.dtype));
  const Piece own = workspace_.layout.sends[hierarchy_.rank];
  kernels::Copy(call.out_bytes(), table_.data() + own.offset, own.bytes);
}

// The pieces form a table with a row for each sender and a column for each receiver, where they
// differ. Each rank fills in its own and leaves the rest zero, so that a bitwise or completes it.
Task Collectives::SmallMove(const Call& call, uint64_t sequence, size_t rows, size_t columns) {
  const Layout& layout = workspace_.layout;
  const auto cell = [&](int sender, int receiver) {
    return table_.data() + (sender % rows * columns + receiver % columns) * layout.longest;
  };
  const size_t bytes = rows * columns * layout.longest;
  std::fill_n(table_.begin(), bytes, std::byte{0});
  for (int receiver = 0; receiver < hierarchy_.size(); ++receiver) {
    const Piece piece = layout.sends[receiver];
    kernels::Copy(cell(hierarchy_.rank, receiver), call.in_bytes() + piece.offset, piece.bytes);
    if (piece.bytes > 0 && !layout.personal) break;
  }
  constexpr kernels::Reduction kOr{DType::kUint8, Op::kOr};
  constexpr Levels kMerge{kOr, kOr};
  co_await signatures_.Run(call, sequence, kMerge, table_.data(), table_.data(), bytes);
  for (int sender = 0; sender < hierarchy_.size(); ++sender) {
    const Piece piece = layout.recvs[sender];
    kernels::Copy(call.out_bytes() + piece.offset, cell(sender, hierarchy_.rank), piece.bytes);
  }
}

Task Collectives::AverageIntegers(const Call& call, uint64_t sequence) {
  co_await signatures_.Run(call, sequence);
  if (call.total_count() == 0) co_return;
  const WideAverage wide(call, hierarchy_.rank, hierarchy_.size());
  if (call.collective != Collective::kAllReduce)
    workspace_.layout.Assign(wide.sum(), hierarchy_.rank, hierarchy_.size());
  co_await StartBulk(wide.sum());
  wide.Narrow();
}

Task Collectives::Large(const Call& call, uint64_t sequence) {
  co_await signatures_.Run(call, sequence);
  co_await StartBulk(call);
}

Task Collectives::StartBulk(const Call& call) {
  switch (call.collective) {
    case Collective::kAllReduce:
      return (call.stripes.empty() ? BulkAllReduce : QuantisedAllReduce)(workspace_, call);
    case Collective::kReduceScatter:
    case Collective::kReduce:
      return BulkReduceParts(workspace_, call);
    case Collective::kAllGather:
      return BulkAllGather(workspace_, call);
    case Collective::kBroadcast:
      return BulkBroadcast(workspace_, call);
    default:
      return BulkDirect(workspace_, call.in_bytes(), call.out_bytes(), outstanding_);
  }
}

// Ranks first tell each other their counts. A second exchange shows that all of them matched, and
// finds the longest piece.
Task Collectives::UnevenAllToAll(const Call& call, uint64_t sequence) {
  co_await signatures_.Run(call, sequence);
  Layout& layout = workspace_.layout;
  const Call counts{.collective = Collective::kAllToAll, .dtype = DType::kUint64, .count = 1};
  layout.Assign(counts, hierarchy_.rank, hierarchy_.size());
  announced_counts_.resize(hierarchy_.size());
  co_await BulkDirect(workspace_, std::as_bytes(call.counts).data(),
                      std::as_writable_bytes(std::span(announced_counts_)).data(), outstanding_);
  for (int sender = 0; sender < hierarchy_.size(); ++sender) {
    if (announced_counts_[sender] != call.recv_counts[sender]) {
      co_await hierarchy_.health.Halt(
          DescribePairMismatch(call, sequence, sender, announced_counts_[sender], hierarchy_.rank,
                               call.recv_counts[sender]));
    }
  }

  layout.Assign(call, hierarchy_.rank, hierarchy_.size());
  constexpr kernels::Reduction kMax{DType::kInt64, Op::kMax};
  constexpr Levels kLongest{kMax, kMax};
  auto* const longest = reinterpret_cast<std::byte*>(&layout.longest);
  co_await signatures_.Run(call, sequence, kLongest, longest, longest, 1);
  co_await StartBulk(call);
}

}  // namespace fusecomm::hierarchical
