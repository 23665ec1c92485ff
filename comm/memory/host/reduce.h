// Element-wise reduction in the fixed order, on the best vector unit of this processor.
#pragma once

#include <cstddef>
#include <span>

#include "comm/core/copy_list.h"
#include "comm/core/non_finite.h"
#include "comm/memory/host/stores.h"

namespace fusecomm::kernels {

struct Reduction {
  DType dtype;
  Op op;  // Never kAvg, which is a sum and one of the next two.
  double multiplier = 1;
  int divisor = 1;
  NonFiniteWatcher* watcher = nullptr;
  const int* ranks = nullptr;      // Whose input each source is. Null if they are partial sums.
  Stores stores = Stores::kPlain;  // Only the first target is streamed.

  // `op` over `ranks` ranks, times `scale`.
  static Reduction Of(DType dtype, Op op, double scale, int ranks);

  // For a level of the tree that leaves scaling to another.
  Reduction Unscaled() const { return {dtype, op, 1, 1, watcher, ranks}; }
  Reduction WatchedBy(NonFiniteWatcher* its_watcher, const int* its_ranks) const {
    return {dtype, op, multiplier, divisor, its_watcher, its_ranks};
  }
  Reduction With(Stores its_stores) const {
    return {dtype, op, multiplier, divisor, watcher, ranks, its_stores};
  }
};

// Combines `count` elements of every source and writes the result to every target. Adjacent
// sources pair up, and an odd one is carried upward. 16-bit floats are combined and scaled in
// float32, and rounded once; sums of integers wrap, but their averages do not. Any alignment works,
// and a target may be a source. For a watcher, `offset` is the byte of the call's input at which
// the sources start.
void Reduce(const Reduction& reduction, std::span<const std::byte* const> sources,
            std::span<std::byte* const> targets, size_t count, size_t offset = 0);

// The first of these floats that is infinite or NaN, or else their count.
size_t FindNonFinite(DType dtype, const std::byte* data, size_t count);

// Between float32 and a 16-bit float, in either direction. Rounds to nearest even.
void Convert(DType from, const std::byte* source, DType to, std::byte* target, size_t count);

// Of floats, accumulated in float64.
double SumOfSquares(const Elements& elements);

}  // namespace fusecomm::kernels
