#include "snapshot/placement.h"

#include <numeric>

#include "comm/core/numbers.h"

namespace fusecomm {
namespace {

constexpr size_t kSmallBytes = 256 * kKiB;  // Of all that a rank is the first holder of.
constexpr size_t kCopiesOfSmallState = 8;

// All ranks in a circle, in which neighbours are on different hosts where that is possible.
class Ring {
 public:
  explicit Ring(const Topology& topology) : order_(topology.size()), position_(topology.size()) {
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::sort(order_, {}, [&](int rank) {
      return std::pair(topology.LocalRankOf(rank), topology.HostOf(rank));
    });
    for (size_t i = 0; i < order_.size(); ++i) position_[order_[i]] = i;
  }

  int After(int rank) const { return order_[(position_[rank] + 1) % order_.size()]; }

 private:
  std::vector<int> order_;
  std::vector<size_t> position_;
};

}  // namespace

Holders HoldersOf(std::span<const BlockList> held) {
  Holders holders;
  for (int rank = 0; rank < std::ssize(held); ++rank) {
    for (const BlockId& block : held[rank]) {
      std::vector<int>& ranks = holders[block];
      if (ranks.empty() || ranks.back() != rank) ranks.push_back(rank);
    }
  }
  return holders;
}

std::vector<BlockTransfer> PlaceCopies(std::span<const BlockList> held,
                                       std::span<const BlockList> wanted,
                                       const Topology& topology) {
  const Holders before = HoldersOf(held);
  Holders after = before;
  std::vector<BlockTransfer> transfers;
  const auto give = [&](const BlockId& block, int rank) {
    std::vector<int>& ranks = after[block];
    if (std::ranges::count(ranks, rank) > 0) return;
    const std::vector<int>& sources = before.at(block);
    transfers.push_back({block, sources[transfers.size() % sources.size()], rank});
    ranks.push_back(rank);
  };
  for (int rank = 0; rank < std::ssize(wanted); ++rank) {
    for (const BlockId& block : wanted[rank]) give(block, rank);
  }

  const Ring ring(topology);
  const size_t most = std::min<size_t>(kCopiesOfSmallState, topology.size());
  for (int rank = 0; rank < topology.size() && most > 1; ++rank) {
    BlockList rare;
    size_t rare_bytes = 0;
    const auto is_apart = [&](int other) {
      return topology.host_count() > 1 ? topology.HostOf(other) != topology.HostOf(rank)
                                       : other != rank;
    };
    for (const BlockId& block : held[rank]) {
      if (before.at(block).front() != rank) continue;
      if (std::ranges::none_of(after[block], is_apart))
        give(block,
             topology.host_count() > 1
                 ? topology.CarrierOn((topology.HostOf(rank) + 1) % topology.host_count(), rank)
                 : ring.After(rank));
      if (after[block].size() >= most) continue;
      rare.push_back(block);
      rare_bytes += block.bytes;
    }
    if (rare_bytes > kSmallBytes) continue;
    for (const BlockId& block : rare) {
      for (int next = ring.After(rank); after[block].size() < most; next = ring.After(next))
        give(block, next);
    }
  }
  return transfers;
}

}  // namespace fusecomm
