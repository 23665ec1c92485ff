#include "comm/backend/hierarchical/bulk.h"
#include "comm/memory/host/copy.h"

namespace fusecomm::hierarchical {
namespace {

// A chunk is one window of every rank's part. Its owner sends it to its carrier on each host, and
// the carriers hand it to their neighbours, so a part crosses to each host only once.
struct AllGatherSteps {
  Piece WindowOf(int owner, size_t chunk) const {
    return workspace.layout.recvs[owner].Slice(chunk * kMessageBytes, kMessageBytes);
  }

  Task Before(size_t chunk, ChunkSlot& /*slot*/) const {
    const Piece own = WindowOf(workspace.hierarchy.rank, chunk);
    if (own.bytes > 0) {
      kernels::Copy(call.out_bytes() + own.offset, call.in_bytes() + chunk * kMessageBytes,
                    own.bytes);
    }
    return {};
  }

  Task Across(size_t chunk, ChunkSlot& slot) const {
    Hierarchy& hierarchy = workspace.hierarchy;
    const Topology& topology = hierarchy.topology;
    const Piece own = WindowOf(hierarchy.rank, chunk);
    for (int step = 1; step < topology.host_count(); ++step) {
      const int host = (hierarchy.host() + step) % topology.host_count();
      for (const int owner : topology.RanksOn(host)) {
        if (topology.CarrierOn(hierarchy.host(), owner) != hierarchy.rank) continue;
        const Piece window = WindowOf(owner, chunk);
        hierarchy.transport.Recv(owner, slot.first_channel, call.out_bytes() + window.offset,
                                 window.bytes, slot.first);
      }
      hierarchy.transport.Send(topology.CarrierOn(host, hierarchy.rank), slot.first_channel,
                               call.out_bytes() + own.offset, own.bytes, slot.first);
    }
    co_await slot.first.Done();
  }

  Task After(size_t chunk, ChunkSlot& /*slot*/) const {
    const Hierarchy& hierarchy = workspace.hierarchy;
    const size_t carriers = hierarchy.local_size();
    if (carriers == 1) co_return;
    Layout& layout = workspace.local_layout;
    for (int host = 0; host < hierarchy.topology.host_count(); ++host) {
      const std::vector<int>& owners = hierarchy.topology.RanksOn(host);
      for (size_t first = 0; first < owners.size(); first += carriers) {
        layout.Reset(hierarchy.local_size(), /*is_personal=*/false, 0);
        for (size_t i = 0; i < carriers && first + i < owners.size(); ++i) {
          layout.recvs[i] = WindowOf(owners[first + i], chunk);
          layout.longest = std::max(layout.longest, layout.recvs[i].bytes);
        }
        std::ranges::fill(layout.sends, layout.recvs[hierarchy.local_rank()]);
        co_await workspace.InsideHost(call.out_bytes(), call.out_bytes());
      }
    }
  }

  Workspace& workspace;
  const Call& call;
};

// Chunks flow from the root through its carriers on the other hosts: along a chain, in which each
// sends every byte once, or down a binary tree if there are too few chunks to fill a chain.
struct BroadcastSteps {
  size_t chunks() const { return CeilDiv(call.bytes(), kMessageBytes); }
  Piece WindowOf(size_t chunk) const {
    return Piece{0, call.bytes()}.Slice(chunk * kMessageBytes, kMessageBytes);
  }

  Task Before(size_t chunk, ChunkSlot& /*slot*/) const {
    if (workspace.hierarchy.rank == call.root) {
      const Piece window = WindowOf(chunk);
      kernels::Copy(call.out_bytes() + window.offset, call.in_bytes() + window.offset,
                    window.bytes);
    }
    return {};
  }

  Task Across(size_t chunk, ChunkSlot& slot) const {
    Hierarchy& hierarchy = workspace.hierarchy;
    const Topology& topology = hierarchy.topology;
    if (topology.CarrierOn(hierarchy.host(), call.root) != hierarchy.rank) co_return;
    const int hosts = topology.host_count();
    const int fan_out = chunks() >= static_cast<size_t>(hosts) ? 1 : 2;
    const int root_host = topology.HostOf(call.root);
    const int position = (hierarchy.host() - root_host + hosts) % hosts;
    const auto carrier = [&](int at) {
      return topology.CarrierOn((root_host + at) % hosts, call.root);
    };
    const Piece window = WindowOf(chunk);
    std::byte* const data = call.out_bytes() + window.offset;
    if (position > 0) {
      hierarchy.transport.Recv(carrier((position - 1) / fan_out), slot.first_channel, data,
                               window.bytes, slot.first);
      co_await slot.first.Done();
    }
    for (int child = position * fan_out + 1; child <= (position + 1) * fan_out && child < hosts;
         ++child) {
      hierarchy.transport.Send(carrier(child), slot.first_channel, data, window.bytes, slot.first);
    }
    co_await slot.first.Done();
  }

  Task After(size_t chunk, ChunkSlot& /*slot*/) const {
    const Hierarchy& hierarchy = workspace.hierarchy;
    if (hierarchy.local_size() == 1) return {};
    const int carrier = hierarchy.topology.CarrierOn(hierarchy.host(), call.root);
    const Piece window = WindowOf(chunk);
    Layout& layout = workspace.local_layout;
    layout.Reset(hierarchy.local_size(), /*is_personal=*/false, window.bytes);
    layout.recvs[hierarchy.topology.LocalRankOf(carrier)] = window;
    if (carrier == hierarchy.rank) std::ranges::fill(layout.sends, window);
    return workspace.InsideHost(call.out_bytes(), call.out_bytes());
  }

  Workspace& workspace;
  const Call& call;
};

}  // namespace

Task BulkAllGather(Workspace& workspace, const Call& call) {
  return workspace.pipeline.Run(AllGatherSteps{workspace, call},
                                CeilDiv(workspace.layout.longest, kMessageBytes));
}

Task BulkBroadcast(Workspace& workspace, const Call& call) {
  const BroadcastSteps steps{workspace, call};
  return workspace.pipeline.Run(steps, steps.chunks());
}

Task BulkDirect(Workspace& workspace, const std::byte* in, std::byte* out,
                Outstanding& outstanding) {
  Hierarchy& hierarchy = workspace.hierarchy;
  const Layout& layout = workspace.layout;
  Layout& local = workspace.local_layout;
  local.Reset(hierarchy.local_size(), layout.personal, layout.longest);
  for (int step = 0; step < hierarchy.size(); ++step) {
    const int peer = (hierarchy.rank + step) % hierarchy.size();
    const Piece send = layout.sends[peer];
    const Piece recv = layout.recvs[peer];
    if (hierarchy.IsLocal(peer)) {
      local.sends[hierarchy.topology.LocalRankOf(peer)] = send;
      local.recvs[hierarchy.topology.LocalRankOf(peer)] = recv;
    } else {
      hierarchy.transport.Recv(peer, kFirstBulkChannel, out + recv.offset, recv.bytes, outstanding);
      hierarchy.transport.Send(peer, kFirstBulkChannel, in + send.offset, send.bytes, outstanding);
    }
  }
  co_await workspace.InsideHost(in, out);
  co_await outstanding.Done();
}

}  // namespace fusecomm::hierarchical
