#include "comm/backend/hierarchical/bulk.h"
#include "comm/memory/host/quantise.h"

namespace fusecomm::hierarchical {
namespace {

// A chunk has a run of stripes for each rail. The rail's carrier sums them straight from the local
// ranks' buckets, and quantises that. Two hosts swap their blocks. More send each stripe to its
// owner, who sums it and sends it back, quantised again. Either way all hosts decode the same
// bytes, their own too, and so get the same bits. The carrier writes them to all local ranks.
class QuantisedSteps {
 public:
  QuantisedSteps(Workspace& workspace, const Call& call)
      : hierarchy_(workspace.hierarchy),
        call_(call),
        levels_(hierarchy_.LevelsOf(call)),
        hosts_(hierarchy_.topology.host_count()),
        me_(hierarchy_.host()),
        rails_(hierarchy_.topology.fewest_on_a_host()),
        run_length_(hosts_ == 2
                        ? kStripesAMessage
                        : hosts_ * std::max(kFewestStripesAMessage, kStripesAMessage * 4 / hosts_)),
        ins_(LocalBuffers(call.in)),
        outs_(LocalBuffers(call.out)),
        decoded_((hosts_ + 1) * kStripeElements) {}

  size_t chunks() const { return CeilDiv(call_.stripes.size(), rails_ * run_length_); }

  static Task Before(size_t /*chunk*/, ChunkSlot& /*slot*/) { return {}; }
  static Task After(size_t /*chunk*/, ChunkSlot& /*slot*/) { return {}; }
  Task Across(size_t chunk, ChunkSlot& slot) {
    if (hierarchy_.local_rank() >= rails_) return {};
    const size_t chunk_length = rails_ * run_length_;
    const Piece in_chunk = Piece{0, call_.stripes.size()}.Slice(chunk * chunk_length, chunk_length);
    const size_t length = CeilDiv(in_chunk.bytes, rails_);
    const Piece run = in_chunk.Slice(hierarchy_.local_rank() * length, length);
    const Stripes stripes = call_.stripes.subspan(run.offset, run.bytes);
    return hosts_ == 2 ? Swap(stripes, slot) : ThroughOwners(stripes, slot);
  }

 private:
  using Stripes = std::span<const Stripe>;
  static constexpr int kStripesAMessage = 112;  // As many bytes as in a swap of floats.
  static constexpr int kFewestStripesAMessage = 32;

  std::vector<std::byte*> LocalBuffers(const void* own) const {
    const shm::Arena::Location location = hierarchy_.local.arena.Locate(own, call_.bytes());
    std::vector<std::byte*> buffers(hierarchy_.local_size());
    for (size_t rank = 0; rank < buffers.size(); ++rank) {
      buffers[rank] =
          location.parts + rank * location.part_bytes + location.place.offset % location.part_bytes;
    }
    return buffers;
  }

  // Await this, or other hosts might succeed with what a failed local rank has written since.
  auto PartialsAreSound() const {
    return Until([sound = hierarchy_.local.local_peers.ReadsAreSound()] { return sound; });
  }

  Task Swap(Stripes stripes, ChunkSlot& slot) {
    size_t bytes = 0;
    for (const Stripe& stripe : stripes) bytes += QuantisedBytes(stripe.count);
    std::byte* const cells = slot.scratch.Reserve(2 * bytes);
    const int other = CarrierOn(1 - me_);
    hierarchy_.transport.Recv(other, slot.first_channel, cells + (1 - me_) * bytes, bytes,
                              slot.first);
    std::byte* next = cells + me_ * bytes;
    for (const Stripe& stripe : stripes) next = QuantisePartial(stripe, next);
    co_await PartialsAreSound();
    hierarchy_.transport.Send(other, slot.first_channel, cells + me_ * bytes, bytes, slot.first);
    co_await slot.first.Done();
    const std::byte* blocks = cells;
    for (const Stripe& stripe : stripes) {
      Decode(stripe, blocks, bytes, hosts_);
      Publish(stripe);
      blocks += QuantisedBytes(stripe.count);
    }
  }

  Task ThroughOwners(Stripes stripes, ChunkSlot& slot) {
    // `by_owner` has this host's partials, and later the sums. `cells` has each host's partials of
    // the stripes that this one owns.
    std::vector<size_t> starts(hosts_ + 1);
    for (const Stripe& stripe : stripes) starts[stripe.owner + 1] += QuantisedBytes(stripe.count);
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    const auto bytes_of = [&](int host) { return starts[host + 1] - starts[host]; };
    const size_t owned = bytes_of(me_);
    std::byte* const by_owner = slot.partials.Reserve(starts.back());
    std::byte* const cells = slot.scratch.Reserve(hosts_ * owned);
    std::vector<std::byte*> next(hosts_);
    const auto rewind = [&] {
      for (int host = 0; host < hosts_; ++host) next[host] = by_owner + starts[host];
    };

    rewind();
    next[me_] = cells + me_ * owned;
    for (const Stripe& stripe : stripes)
      next[stripe.owner] = QuantisePartial(stripe, next[stripe.owner]);
    co_await PartialsAreSound();
    Transport& transport = hierarchy_.transport;
    for (int step = 1; step < hosts_; ++step) {
      const int host = (me_ + step) % hosts_;
      transport.Recv(CarrierOn(host), slot.first_channel, cells + host * owned, owned, slot.first);
      transport.Send(CarrierOn(host), slot.first_channel, by_owner + starts[host], bytes_of(host),
                     slot.first);
    }
    co_await slot.first.Done();

    size_t at = 0;
    for (const Stripe& stripe : stripes) {
      if (stripe.owner != me_) continue;
      Decode(stripe, cells + at, owned, hosts_);
      kernels::Quantise(Sum(levels_.inside.WatchedBy(nullptr, nullptr), stripe), stripe.count,
                        stripe.sum_residual, by_owner + starts[me_] + at);
      at += QuantisedBytes(stripe.count);
    }
    for (int step = 1; step < hosts_; ++step) {
      const int host = (me_ + step) % hosts_;
      transport.Recv(CarrierOn(host), slot.second_channel, by_owner + starts[host], bytes_of(host),
                     slot.second);
      transport.Send(CarrierOn(host), slot.second_channel, by_owner + starts[me_], owned,
                     slot.second);
    }
    co_await slot.second.Done();

    rewind();
    for (const Stripe& stripe : stripes) {
      Decode(stripe, next[stripe.owner], 0, 1);
      Publish(stripe);
      next[stripe.owner] += QuantisedBytes(stripe.count);
    }
  }

  // Returns the end of the blocks.
  std::byte* QuantisePartial(const Stripe& stripe, std::byte* blocks) {
    sources_.clear();
    for (const std::byte* in : ins_) sources_.push_back(in + stripe.offset * sizeof(float));
    kernels::Quantise(Sum(levels_.inside, stripe), stripe.count, stripe.partial_residual, blocks);
    return blocks + QuantisedBytes(stripe.count);
  }

  // Makes the sources of `count` versions of the stripe, which lie `stride` apart.
  void Decode(const Stripe& stripe, const std::byte* blocks, size_t stride, int count) {
    sources_.clear();
    for (int i = 0; i < count; ++i) {
      float* const values = &decoded_[(i + 1) * kStripeElements];
      kernels::Dequantise(blocks + i * stride, stripe.count, values);
      sources_.push_back(reinterpret_cast<const std::byte*>(values));
    }
  }

  const float* Sum(const kernels::Reduction& reduction, const Stripe& stripe) {
    if (sources_.size() == 1 && reduction.watcher == nullptr)
      return reinterpret_cast<const float*>(sources_[0]);
    auto* const sum = reinterpret_cast<std::byte*>(decoded_.data());
    kernels::Reduce(reduction, sources_, {&sum, 1}, stripe.count, stripe.offset * sizeof(float));
    return decoded_.data();
  }

  // The scaled sum of the sources, for every local rank.
  void Publish(const Stripe& stripe) {
    targets_.clear();
    for (std::byte* out : outs_) targets_.push_back(out + stripe.offset * sizeof(float));
    kernels::Reduce(levels_.across.WatchedBy(call_.watcher, nullptr), sources_, targets_,
                    stripe.count);
  }

  int CarrierOn(int host) const { return hierarchy_.topology.CarrierOn(host, hierarchy_.rank); }

  Hierarchy& hierarchy_;
  const Call& call_;
  Levels levels_;
  int hosts_;
  int me_;
  int rails_;
  size_t run_length_;
  std::vector<std::byte*> ins_;  // By local rank.
  std::vector<std::byte*> outs_;
  std::vector<float> decoded_;  // A stripe for a sum, and one for each host.
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;
};

}  // namespace

Task QuantisedAllReduce(Workspace& workspace, const Call& call) {
  QuantisedSteps steps(workspace, call);
  const size_t chunks = steps.chunks();
  co_await workspace.pipeline.Run(std::move(steps), chunks);
  co_await workspace.hierarchy.local.group.AllLetGo();
}

}  // namespace fusecomm::hierarchical
