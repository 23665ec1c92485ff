// Moves or reduces the pieces of a Layout among local ranks.
#pragma once

#include <optional>
#include <vector>

#include "comm/backend/shm/group.h"
#include "comm/backend/shm/stage_writer.h"
#include "comm/core/layout.h"
#include "comm/memory/host/output_writer.h"

namespace fusecomm::shm {

// With a reduction, the pieces sent to a rank are combined into the start of its `out`.
struct Traffic {
  const Layout* layout;
  const std::byte* in;
  std::byte* out;
  std::optional<kernels::Reduction> reduction;
};

// A sender packs a window of each piece into shared memory, one cell for each receiver, or one for
// all if they get the same. Receivers unpack the cells meant for them.
class Exchange {
 public:
  explicit Exchange(Group& group) : group_(group), sources_(group.size()) {}

  size_t CellCount(const Layout& layout) const {
    return layout.personal ? std::max(group_.size() - 1, 1) : 1;
  }

  // Packs bytes `start` to `start + cell_bytes` of this rank's pieces into `cells`.
  void Pack(const Traffic& traffic, size_t start, size_t cell_bytes, std::byte* cells);

  // Takes all that is meant for this rank; `pieces` has each sender's.
  void TakeWhole(const Traffic& traffic, std::span<const std::byte* const> pieces) {
    std::ranges::copy(pieces, sources_.begin());
    Take(traffic, 0, traffic.layout->longest);
  }

  // Any length, window by window through the stages. The ranks must have agreed on the call.
  Task Stream(Traffic traffic);

  // The same, faster if ranks both send and receive. It must be all that the call does with the
  // stages, after a barrier.
  Task StreamAlone(Traffic traffic);

  // Reads straight from the senders' bucket memory; `pieces` has each one's piece for this rank.
  Task ReadDirectly(Traffic traffic, std::span<const std::byte* const> pieces);

 private:
  Task SwapInPairs(Traffic traffic);
  void CopyOwnPiece(const Traffic& traffic, size_t start, size_t bytes);
  // Takes a window from `sources_`, to which it adds this rank's own piece.
  void Take(const Traffic& traffic, size_t start, size_t bytes);

  Group& group_;
  std::vector<const std::byte*> sources_;
  // Except in rooted calls, a rank fills stages that it has just read, which costs less.
  std::array<StageWriter, 2> writers_;
  // Of each set of swapped cells. The next call too begins with the cells that it has read last.
  std::array<uint64_t, 2> fills_{};
  kernels::OutputWriter own_;
  kernels::OutputWriter received_;
  kernels::OutputWriter swapped_;
  kernels::OutputWriter reduced_;
};

// How much of each piece to stage in a round: what fits, or less, so that even a short stream
// overlaps writing with reading. Windows are even: a short last one would pass on its whole cell,
// but only a few of its cache lines.
size_t WindowBytes(size_t longest, size_t stage_bytes, size_t cell_count);

// Work between two pauses when nothing is staged.
inline constexpr size_t kDirectWindowBytes = 256 * kKiB;

}  // namespace fusecomm::shm
