// Which bytes of its buffers a rank sends to and receives from each rank, whatever the transport.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "comm/core/call.h"
#include "comm/core/numbers.h"

namespace fusecomm {

struct Piece {
  size_t offset = 0;
  size_t bytes = 0;

  // What lies within `length` bytes from `start` of this piece, which may be nothing.
  Piece Slice(size_t start, size_t length) const {
    start = std::min(start, bytes);
    return {offset + start, std::min(length, bytes - start)};
  }

  // One of `shares` nearly equal shares. They start whole cache lines apart, so that no element is
  // split and no two owners write one line.
  Piece Share(size_t index, size_t shares) const {
    const size_t length = RoundUp(CeilDiv(bytes, shares), kCacheLineBytes);
    return Slice(index * length, length);
  }
};

struct Layout {
  // Whether receivers get different pieces. Otherwise all of `sends` that are not empty are equal.
  bool personal = false;
  bool is_rooted = false;
  // The longest piece that any rank sends; the same on every rank.
  size_t longest = 0;
  std::vector<Piece> sends;  // Within `in`, for each receiver.
  std::vector<Piece> recvs;  // Within `out`, for each sender. Reductions leave it empty.

  void Reset(int size, bool is_personal, size_t longest_bytes);

  // For any call that moves data, except all-reduce. With pairwise counts it gets only this
  // rank's `longest`.
  void Assign(const Call& call, int rank, int size);
};

}  // namespace fusecomm
