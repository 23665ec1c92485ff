// Who sends which block to whom. Every rank works out the same list.
#pragma once

#include "comm/core/topology.h"
#include "snapshot/block.h"

namespace fusecomm {

struct BlockTransfer {
  BlockId block;
  int from;
  int to;
};

// The ranks that hold each block, in ascending order.
using Holders = ByBlock<std::vector<int>>;
Holders HoldersOf(std::span<const BlockList> held);

// `held` and `wanted` are by rank, and some rank holds whatever is wanted. After these transfers
// each rank has what it wants, and every block lies on two hosts, or on two ranks of the only host.
// What is small goes to several more, so that ranks which differ only in that may die together.
std::vector<BlockTransfer> PlaceCopies(std::span<const BlockList> held,
                                       std::span<const BlockList> wanted, const Topology& topology);

}  // namespace fusecomm
