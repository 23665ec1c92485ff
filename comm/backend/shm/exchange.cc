#include "comm/backend/shm/exchange.h"

namespace fusecomm::shm {

size_t WindowBytes(size_t longest, size_t stage_bytes, size_t cell_count) {
  constexpr size_t kShortestWindow = 16 * kKiB;
  const size_t most = RoundDown(stage_bytes / cell_count, kCacheLineBytes);
  const size_t rounds =
      std::max(std::clamp<size_t>(longest / kShortestWindow, 1, 4), CeilDiv(longest, most));
  return RoundUp(CeilDiv(std::max<size_t>(longest, 1), rounds), kCacheLineBytes);
}

void Exchange::Pack(const Traffic& traffic, size_t start, size_t cell_bytes, std::byte* cells) {
  const Layout& layout = *traffic.layout;
  StageWriter& writer = writers_[layout.is_rooted ? 1 : 0];
  for (int receiver = 0; receiver < group_.size(); ++receiver) {
    const Piece window = layout.sends[receiver].Slice(start, cell_bytes);
    if (receiver == group_.rank() || window.bytes == 0) continue;
    const size_t cell = layout.personal ? CellIndex(group_.rank(), receiver) : 0;
    writer.Write(cells + cell * cell_bytes, traffic.in + window.offset, window.bytes,
                 layout.longest);
    if (!layout.personal) return;
  }
}

void Exchange::Take(const Traffic& traffic, size_t start, size_t bytes) {
  const Layout& layout = *traffic.layout;
  const Piece own = layout.sends[group_.rank()].Slice(start, bytes);
  sources_[group_.rank()] = traffic.in + own.offset;
  if (traffic.reduction) {
    if (own.bytes == 0) return;
    std::byte* const target = traffic.out + start;
    return reduced_.Reduce(*traffic.reduction, sources_, {&target, 1}, own, layout.longest);
  }
  CopyOwnPiece(traffic, start, bytes);
  for (int sender = 0; sender < group_.size(); ++sender) {
    const Piece window = layout.recvs[sender].Slice(start, bytes);
    if (sender == group_.rank() || window.bytes == 0) continue;
    received_.Copy(traffic.out + window.offset, sources_[sender], window.bytes, layout.longest);
  }
}

void Exchange::CopyOwnPiece(const Traffic& traffic, size_t start, size_t bytes) {
  const Layout& layout = *traffic.layout;
  const Piece window = layout.recvs[group_.rank()].Slice(start, bytes);
  if (window.bytes == 0) return;
  own_.Copy(traffic.out + window.offset, traffic.in + layout.sends[group_.rank()].offset + start,
            window.bytes, layout.longest);
}

// Each rank stages one round ahead of what it takes. So a rank that has staged round r has taken
// round r - 2, and four stages are never overwritten too early.
Task Exchange::Stream(Traffic traffic) {
  static_assert(kStageCount >= 4);

  const size_t longest = traffic.layout->longest;
  const size_t window =
      WindowBytes(longest, group_.segment().stage_bytes(), CellCount(*traffic.layout));
  const size_t rounds = CeilDiv(longest, window);
  const uint64_t first = group_.TakeRounds(rounds);
  for (size_t i = 0; i <= rounds; ++i) {
    if (i < rounds) {
      Pack(traffic, i * window, window, group_.PassedStage(group_.rank(), first + i));
      group_.Raise(&RankState::staged, first + i);
    }
    if (i == 0) continue;
    const uint64_t round = first + i - 1;
    co_await group_.AllReach(&RankState::staged, round);
    for (int sender = 0; sender < group_.size(); ++sender) {
      const size_t cell = traffic.layout->personal ? CellIndex(sender, group_.rank()) : 0;
      sources_[sender] = group_.PassedStage(sender, round) + cell * window;
    }
    Take(traffic, (i - 1) * window, window);
    co_await Pause();
  }
}

Task Exchange::StreamAlone(Traffic traffic) {
  const Layout& layout = *traffic.layout;
  const bool has_one_reader = layout.personal || group_.size() == 2;
  return has_one_reader && !layout.is_rooted && !traffic.reduction ? SwapInPairs(traffic)
                                                                   : Stream(traffic);
}

// A rank refills each cell, in the pass that empties it, with what it has for the cell's sender.
// Two sets of cells take turns, so that neither rank waits for the other's current pass.
Task Exchange::SwapInPairs(Traffic traffic) {
  constexpr size_t kSets = std::tuple_size_v<decltype(fills_)>;
  const Layout& layout = *traffic.layout;
  const Segment& segment = group_.segment();
  const int me = group_.rank();
  const int size = group_.size();
  const size_t window = WindowBytes(layout.longest, segment.stage_bytes(), std::max(size - 1, 1));
  const size_t rounds = CeilDiv(layout.longest, window);
  const uint64_t first = group_.TakeRounds(rounds);
  for (size_t i = 0; i < rounds + kSets; ++i) {
    if (i >= kSets) co_await group_.AllReach(&RankState::staged, first + i - kSets);
    const uint64_t fills = fills_[i % kSets];
    for (int peer = 0; peer < size; ++peer) {
      if (peer == me) continue;
      const auto [owner, other] = fills % 2 == 0 ? std::pair(me, peer) : std::pair(peer, me);
      const Piece taken =
          i >= kSets ? layout.recvs[peer].Slice((i - kSets) * window, window) : Piece();
      const Piece given = layout.sends[peer].Slice(i * window, window);
      swapped_.Swap({traffic.out + taken.offset, taken.bytes},
                    segment.StageOf(owner, i % kSets) + CellIndex(owner, other) * window,
                    {traffic.in + given.offset, given.bytes}, layout.longest);
    }
    if (i >= rounds) continue;
    ++fills_[i % kSets];
    group_.Raise(&RankState::staged, first + i);
    CopyOwnPiece(traffic, i * window, window);
    co_await Pause();
  }
}

Task Exchange::ReadDirectly(Traffic traffic, std::span<const std::byte* const> pieces) {
  for (size_t start = 0; start < traffic.layout->longest; start += kDirectWindowBytes) {
    for (int sender = 0; sender < group_.size(); ++sender)
      sources_[sender] = pieces[sender] + start;
    Take(traffic, start, kDirectWindowBytes);
    co_await Pause();
  }
  co_await group_.AllLetGo();
}

}  // namespace fusecomm::shm
