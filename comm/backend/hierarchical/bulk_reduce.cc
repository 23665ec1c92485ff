#include "comm/backend/hierarchical/bulk.h"

namespace fusecomm::hierarchical {
namespace {

size_t SliceBytes(int hosts) {
  // With its headers, it fits two of TCP's 64 KiB bursts. That is faster than ucx::kMessageBytes.
  constexpr size_t kSwappedBytes = 120 * kKiB;
  if (hosts == 2) return kSwappedBytes;
  return hosts *
         RoundDown(std::min(ucx::kMessageBytes, kSlotScratchBytes / hosts), kCacheLineBytes);
}

// A chunk has one slice for each rail, and local rank l of every host carries rail l. Inside the
// host, each slice is reduced to its carrier. The carriers of a rail then own a share of the slice
// each: they send every share to its owner, who reduces all hosts at once, in the fixed order, and
// sends the sum back. Last, the carriers hand their slices to the other local ranks.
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
    hierarchy_.worker.Recv(other, slot.first_channel, slot.scratch, slice.bytes, slot.first);
    hierarchy_.worker.Send(other, slot.first_channel, in + slice.offset, slice.bytes, slot.first);
    co_await slot.first.Done();
    std::array<const std::byte*, 2> sources = {slot.scratch, slot.scratch};
    sources[me] = in + slice.offset;
    std::byte* const sum = call_.out_bytes() + slice.offset;
    kernels::Reduce(levels_.across, sources, {&sum, 1}, slice.bytes / ElementBytes(call_.dtype),
                    slice.offset);
  }

  Task InShares(const std::byte* in, Piece slice, ChunkSlot& slot) {
    ucx::Worker& worker = hierarchy_.worker;
    const int me = hierarchy_.host();
    std::byte* const out = call_.out_bytes();
    const Piece owned = slice.Share(me, hosts_);
    // Starting from the next host spreads the first messages over all receivers.
    for (int step = 1; step < hosts_; ++step) {
      const int host = (me + step) % hosts_;
      const Piece share = slice.Share(host, hosts_);
      worker.Recv(CarrierOn(host), slot.first_channel, slot.scratch + host * owned.bytes,
                  owned.bytes, slot.first);
      worker.Send(CarrierOn(host), slot.first_channel, in + share.offset, share.bytes, slot.first);
    }
    co_await slot.first.Done();

    std::vector<const std::byte*>& sources = workspace_.sources;
    sources.resize(hosts_);
    for (int host = 0; host < hosts_; ++host) sources[host] = slot.scratch + host * owned.bytes;
    sources[me] = in + owned.offset;
    std::byte* const sum = out + owned.offset;
    kernels::Reduce(levels_.across, sources, {&sum, 1}, owned.bytes / ElementBytes(call_.dtype),
                    owned.offset);

    for (int step = 1; step < hosts_; ++step) {
      const int host = (me + step) % hosts_;
      const Piece share = slice.Share(host, hosts_);
      worker.Recv(CarrierOn(host), slot.second_channel, out + share.offset, share.bytes,
                  slot.second);
      worker.Send(CarrierOn(host), slot.second_channel, sum, owned.bytes, slot.second);
    }
    co_await slot.second.Done();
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

// A chunk is one window of every rank's part. Each host reduces a part to the local rank that
// carries it, which sends that partial to the part's owner, who reduces all hosts at once.
//
// Scratch holds one cell for each host's incoming partial, and then the partials that this rank
// carries: for each host, one for each wave of as many of its ranks as there are ranks here.
class ReducePartsSteps {
 public:
  ReducePartsSteps(Workspace& workspace, const Call& call)
      : workspace_(workspace),
        hierarchy_(workspace.hierarchy),
        topology_(hierarchy_.topology),
        call_(call),
        levels_(hierarchy_.LevelsOf(call)),
        waves_(CeilDiv(topology_.most_on_a_host(), topology_.fewest_on_a_host())),
        window_(RoundDown(std::min(ucx::kMessageBytes,
                                   kSlotScratchBytes / (topology_.host_count() * (waves_ + 1))),
                          kCacheLineBytes)) {}

  size_t chunks() const { return CeilDiv(workspace_.layout.longest, window_); }

  Task Before(size_t chunk, ChunkSlot& slot) {
    if (topology_.flat()) co_return;
    Layout& layout = workspace_.local_layout;
    const size_t carriers = hierarchy_.local_size();
    for (int host = 0; host < topology_.host_count(); ++host) {
      const std::vector<int>& owners = topology_.RanksOn(host);
      for (size_t first = 0; first < owners.size(); first += carriers) {
        layout.Reset(hierarchy_.local_size(), /*is_personal=*/true, 0);
        for (size_t i = 0; i < carriers && first + i < owners.size(); ++i) {
          layout.sends[i] = WindowOf(owners[first + i], chunk);
          layout.longest = std::max(layout.longest, layout.sends[i].bytes);
        }
        co_await workspace_.InsideHost(call_.in_bytes(), CarriedCell(owners[first], slot),
                                       levels_.inside);
      }
    }
  }

  Task Across(size_t chunk, ChunkSlot& slot) {
    const int me = hierarchy_.rank;
    const size_t owned = WindowOf(me, chunk).bytes;
    for (int host = 0; host < topology_.host_count(); ++host) {
      if (host == hierarchy_.host()) continue;
      hierarchy_.worker.Recv(topology_.CarrierOn(host, me), slot.first_channel,
                             slot.scratch + host * window_, owned, slot.first);
      for (const int owner : topology_.RanksOn(host)) {
        if (topology_.CarrierOn(hierarchy_.host(), owner) != me) continue;
        hierarchy_.worker.Send(owner, slot.first_channel, PartialFor(owner, chunk, slot),
                               WindowOf(owner, chunk).bytes, slot.first);
      }
    }
    co_await slot.first.Done();
    if (owned == 0) co_return;

    std::vector<const std::byte*>& sources = workspace_.sources;
    sources.resize(topology_.host_count());
    for (size_t host = 0; host < sources.size(); ++host)
      sources[host] = slot.scratch + host * window_;
    sources[hierarchy_.host()] = PartialFor(me, chunk, slot);
    std::byte* const sum = call_.out_bytes() + chunk * window_;
    kernels::Reduce(levels_.across, sources, {&sum, 1}, owned / ElementBytes(call_.dtype),
                    WindowOf(me, chunk).offset);
  }

  static Task After(size_t /*chunk*/, ChunkSlot& /*slot*/) { return {}; }

 private:
  Piece WindowOf(int owner, size_t chunk) const {
    return workspace_.layout.sends[owner].Slice(chunk * window_, window_);
  }
  std::byte* CarriedCell(int owner, ChunkSlot& slot) const {
    const size_t wave = topology_.LocalRankOf(owner) / hierarchy_.local_size();
    return slot.scratch +
           (topology_.host_count() + topology_.HostOf(owner) * waves_ + wave) * window_;
  }
  const std::byte* PartialFor(int owner, size_t chunk, ChunkSlot& slot) const {
    return topology_.flat() ? call_.in_bytes() + WindowOf(owner, chunk).offset
                            : CarriedCell(owner, slot);
  }

  Workspace& workspace_;
  Hierarchy& hierarchy_;
  const Topology& topology_;
  const Call& call_;
  Levels levels_;
  size_t waves_;
  size_t window_;
};

}  // namespace

Task BulkAllReduce(Workspace& workspace, const Call& call) {
  const AllReduceSteps steps(workspace, call);
  return workspace.pipeline.Run(steps, steps.chunks());
}

Task BulkReduceParts(Workspace& workspace, const Call& call) {
  const ReducePartsSteps steps(workspace, call);
  return workspace.pipeline.Run(steps, steps.chunks());
}

}  // namespace fusecomm::hierarchical
