#include "comm/backend/hierarchical/bulk.h"

namespace fusecomm::hierarchical {
namespace {

// With many hosts the scratch grows, rather than the messages shrinking to nothing.
constexpr size_t kShortestWindow = 32 * kKiB;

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
        cells_(topology_.host_count() * (topology_.flat() ? 1 : waves_ + 1)),
        window_(RoundDown(
            std::min(std::clamp(kSlotScratchBytes / cells_, kShortestWindow, kMessageBytes),
                     workspace.layout.longest + kCacheLineBytes),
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
      hierarchy_.transport.Recv(topology_.CarrierOn(host, me), slot.first_channel, Cell(slot, host),
                                owned, slot.first);
      for (const int owner : topology_.RanksOn(host)) {
        if (topology_.CarrierOn(hierarchy_.host(), owner) != me) continue;
        hierarchy_.transport.Send(owner, slot.first_channel, PartialFor(owner, chunk, slot),
                                  WindowOf(owner, chunk).bytes, slot.first);
      }
    }
    co_await slot.first.Done();
    if (owned == 0) co_return;

    std::vector<const std::byte*>& sources = workspace_.sources;
    sources.resize(topology_.host_count());
    for (size_t host = 0; host < sources.size(); ++host) sources[host] = Cell(slot, host);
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
  std::byte* Cell(ChunkSlot& slot, size_t index) const {
    return slot.scratch.Reserve(cells_ * window_) + index * window_;
  }
  std::byte* CarriedCell(int owner, ChunkSlot& slot) const {
    const size_t wave = topology_.LocalRankOf(owner) / hierarchy_.local_size();
    return Cell(slot, topology_.host_count() + topology_.HostOf(owner) * waves_ + wave);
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
  size_t cells_;
  size_t window_;
};

}  // namespace

Task BulkReduceParts(Workspace& workspace, const Call& call) {
  const ReducePartsSteps steps(workspace, call);
  return workspace.pipeline.Run(steps, steps.chunks());
}

}  // namespace fusecomm::hierarchical
