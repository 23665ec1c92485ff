#include "comm/backend/hierarchical/bulk.h"

namespace fusecomm::hierarchical {
namespace {

size_t SliceBytes(int hosts) {
  // With its headers, it fits four of TCP's 64 KiB bursts. That is faster than kMessageBytes.
  constexpr size_t kSwappedBytes = 240 * kKiB;
  return hosts == 2 ? kSwappedBytes : std::min(hosts * kMessageBytes, kSlotScratchBytes);
}

// A chunk has one slice for each rail, and local rank l of every host carries rail l. Inside the
// host, each slice is reduced to its carrier. The carriers of a rail then all-reduce it along the
// ShareTree. Last, the carriers hand their slices to the other local ranks.
class AllReduceSteps {
 public:
  AllReduceSteps(Workspace& workspace, const Call& call)
      : workspace_(workspace),
        hierarchy_(workspace.hierarchy),
        call_(call),
        levels_(hierarchy_.LevelsOf(call)),
        hosts_(hierarchy_.topology.host_count()),
        rails_(hierarchy_.topology.fewest_on_a_host()),
        chunk_bytes_(rails_ * SliceBytes(hosts_)) {}

  size_t chunks() const { return CeilDiv(call_.bytes(), chunk_bytes_); }

  Task Before(size_t chunk, ChunkSlot& /*slot*/) {
    if (hierarchy_.topology.flat()) return {};
    Layout& layout = workspace_.local_layout;
    layout.Reset(hierarchy_.local_size(), /*is_personal=*/true, SliceOf(chunk, 0).bytes);
    for (int rail = 0; rail < rails_; ++rail) layout.sends[rail] = SliceOf(chunk, rail);
    return workspace_.InsideHost(call_.in_bytes(),
                                 call_.out_bytes() + layout.sends[hierarchy_.local_rank()].offset,
                                 levels_.inside);
  }

  Task Across(size_t chunk, ChunkSlot& slot) {
    if (hierarchy_.local_rank() >= rails_) return {};
    const std::byte* const in = hierarchy_.topology.flat() ? call_.in_bytes() : call_.out_bytes();
    const Piece slice = SliceOf(chunk, hierarchy_.local_rank());
    return hosts_ == 2 ? Swap(in, slice, slot) : InShares(in, slice, slot);
  }

  Task After(size_t chunk, ChunkSlot& /*slot*/) {
    if (hierarchy_.local_size() == 1) return {};
    Layout& layout = workspace_.local_layout;
    layout.Reset(hierarchy_.local_size(), /*is_personal=*/false, SliceOf(chunk, 0).bytes);
    for (int rail = 0; rail < rails_; ++rail) layout.recvs[rail] = SliceOf(chunk, rail);
    std::ranges::fill(layout.sends, layout.recvs[hierarchy_.local_rank()]);
    return workspace_.InsideHost(call_.out_bytes(), call_.out_bytes());
  }

 private:
  // Two hosts move no more bytes by swapping whole slices, and wait for each other half as often.
  Task Swap(const std::byte* in, Piece slice, ChunkSlot& slot) {
    const int me = hierarchy_.host();
    const int other = CarrierOn(1 - me);
    std::byte* const theirs = slot.scratch.Reserve(slice.bytes);
    hierarchy_.transport.Recv(other, slot.first_channel, theirs, slice.bytes, slot.first);
    hierarchy_.transport.Send(other, slot.first_channel, in + slice.offset, slice.bytes,
                              slot.first);
    co_await slot.first.Done();
    std::array<const std::byte*, 2> sources = {theirs, theirs};
    sources[me] = in + slice.offset;
    std::byte* const sum = call_.out_bytes() + slice.offset;
    kernels::Reduce(levels_.across, sources, {&sum, 1}, slice.bytes / ElementBytes(call_.dtype),
                    slice.offset);
  }

  // Where a level finds its partials of a slice, or leaves them.
  struct Partials {
    std::byte* data;  // Of the slice's first element.
    DType dtype;
  };

  Task InShares(const std::byte* in, Piece slice, ChunkSlot& slot) {
    const std::vector<ShareTree::Level>& levels = hierarchy_.share_tree.levels();
    const Partials result{call_.out_bytes() + slice.offset, call_.dtype};
    // Between levels 16-bit floats are float32, so that they are rounded only at the end.
    const Partials between = IsHalf(call_.dtype) && levels.size() > 1
                                 ? Partials{slot.partials.Reserve(2 * slice.bytes), DType::kFloat32}
                                 : result;
    Partials from{const_cast<std::byte*>(in) + slice.offset, call_.dtype};
    for (const ShareTree::Level& level : levels) {
      co_await SumLevel(level, slice, from, between, slot);
      from = between;
    }
    for (const ShareTree::Sum& sum : levels.back().sums) {
      if (between.dtype != result.dtype) Narrow(slice, sum.share, between, result);
    }

    Transport& transport = hierarchy_.transport;
    for (auto level = levels.rbegin(); level != levels.rend(); ++level) {
      for (const auto& [share, host] : level->handoffs) {
        const std::span<std::byte> bytes = BytesOf(slice, share, result);
        transport.Recv(CarrierOn(host), slot.second_channel, bytes.data(), bytes.size(),
                       slot.second);
      }
      for (const auto& [share, hosts] : level->sums) {
        const std::span<std::byte> bytes = BytesOf(slice, share, result);
        for (const int host : hosts) {
          if (host == hierarchy_.host()) continue;
          transport.Send(CarrierOn(host), slot.second_channel, bytes.data(), bytes.size(),
                         slot.second);
        }
      }
      co_await slot.second.Done();
    }
  }

  Task SumLevel(const ShareTree::Level& level, Piece slice, Partials from, Partials to,
                ChunkSlot& slot) {
    // No share is longer than one that starts the slice. A cell has room to widen it.
    const size_t longest = BytesOf(slice, {0, level.sums[0].share.count}, from).size();
    const size_t cell_bytes = from.dtype == to.dtype ? longest : 3 * longest;
    const size_t members = level.sums[0].hosts.size();
    std::byte* const cells = slot.scratch.Reserve(level.sums.size() * members * cell_bytes);
    std::byte* cell = cells;
    for (const auto& [share, hosts] : level.sums) {
      for (const int host : hosts) {
        if (host != hierarchy_.host()) {
          hierarchy_.transport.Recv(CarrierOn(host), slot.first_channel, cell,
                                    BytesOf(slice, share, from).size(), slot.first);
        }
        cell += cell_bytes;
      }
    }
    for (const auto& [share, host] : level.handoffs) {
      const std::span<std::byte> bytes = BytesOf(slice, share, from);
      hierarchy_.transport.Send(CarrierOn(host), slot.first_channel, bytes.data(), bytes.size(),
                                slot.first);
    }
    co_await slot.first.Done();

    cell = cells;
    std::vector<const std::byte*>& sources = workspace_.sources;
    for (const auto& [share, hosts] : level.sums) {
      const Piece piece = PieceOf(slice, share);
      const size_t count = piece.bytes / ElementBytes(call_.dtype);
      sources.clear();
      for (const int host : hosts) {
        sources.push_back(host == hierarchy_.host() ? BytesOf(slice, share, from).data() : cell);
        if (from.dtype != to.dtype) {
          kernels::Convert(from.dtype, sources.back(), to.dtype, cell + longest, count);
          sources.back() = cell + longest;
        }
        cell += cell_bytes;
      }
      std::byte* const sum = BytesOf(slice, share, to).data();
      kernels::Reduce(ReductionAt(level, to.dtype), sources, {&sum, 1}, count,
                      piece.offset / ElementBytes(call_.dtype) * ElementBytes(to.dtype));
    }
  }

  kernels::Reduction ReductionAt(const ShareTree::Level& level, DType dtype) const {
    const std::vector<ShareTree::Level>& all = hierarchy_.share_tree.levels();
    kernels::Reduction reduction =
        &level == &all.back() ? levels_.across : levels_.across.Unscaled();
    reduction.dtype = dtype;
    // Only at the first level can a source be one rank's input.
    const bool has_inputs = &level == all.data() && reduction.ranks != nullptr;
    reduction.ranks = has_inputs ? reduction.ranks + level.sums[0].hosts[0] : nullptr;
    return reduction;
  }

  void Narrow(Piece slice, ShareTree::Share share, Partials from, Partials to) const {
    const std::span<std::byte> bytes = BytesOf(slice, share, to);
    const size_t count = bytes.size() / ElementBytes(to.dtype);
    kernels::Convert(from.dtype, BytesOf(slice, share, from).data(), to.dtype, bytes.data(), count);
    if (call_.watcher != nullptr && kernels::FindNonFinite(to.dtype, bytes.data(), count) < count)
      call_.watcher->NoteResult();
  }

  Piece PieceOf(Piece slice, ShareTree::Share share) const {
    const size_t unit =
        RoundUp(CeilDiv(slice.bytes, hierarchy_.share_tree.units()), kCacheLineBytes);
    return slice.Slice(share.first * unit, share.count * unit);
  }
  std::span<std::byte> BytesOf(Piece slice, ShareTree::Share share, Partials partials) const {
    const Piece piece = PieceOf(slice, share);
    const size_t widening = ElementBytes(partials.dtype) / ElementBytes(call_.dtype);
    return {partials.data + (piece.offset - slice.offset) * widening, piece.bytes * widening};
  }
  Piece SliceOf(size_t chunk, int rail) const {
    return Piece{0, call_.bytes()}.Slice(chunk * chunk_bytes_, chunk_bytes_).Share(rail, rails_);
  }
  int CarrierOn(int host) const { return hierarchy_.topology.CarrierOn(host, hierarchy_.rank); }

  Workspace& workspace_;
  Hierarchy& hierarchy_;
  const Call& call_;
  Levels levels_;
  int hosts_;
  int rails_;
  size_t chunk_bytes_;
};

}  // namespace

Task BulkAllReduce(Workspace& workspace, const Call& call) {
  const AllReduceSteps steps(workspace, call);
  // A swap waits for one crossing, not two, and fewer chunks in flight stay in the cache.
  const bool swaps = workspace.hierarchy.topology.host_count() == 2;
  return workspace.pipeline.Run(steps, steps.chunks(), swaps ? 2 : kChunkSlots);
}

}  // namespace fusecomm::hierarchical
