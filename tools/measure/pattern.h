// Test data, and what reducing it must give.
#pragma once

#include <cstddef>
#include <vector>

#include "comm/core/dtype.h"
#include "fusecomm.h"

namespace fusecomm::tools {

// An endless sequence of small whole numbers, different for each rank. It repeats with a prime
// period, so that it is quick to write and to check, and yet a misplaced piece shows.
class Pattern {
 public:
  // `op` only makes the values suit it.
  static Pattern OfRank(DType dtype, Op op, int rank);
  // `least_precise` is the narrowest type that the values pass through on the way.
  static Pattern OfReduction(DType dtype, Op op, int ranks, DType least_precise);

  // All take the sequence from its element `phase` on.
  void Write(fusecomm_memory memory, std::byte* target, size_t phase, size_t count) const;
  struct Deviation {
    size_t wrong = 0;  // Beyond what rounding explains.
    double squared_error = 0;
    double squared_reference = 0;
  };
  // Adds to `deviation`.
  void Compare(fusecomm_memory memory, const std::byte* actual, size_t phase, size_t count,
               Deviation& deviation) const;
  size_t CountWrong(fusecomm_memory memory, const std::byte* actual, size_t phase,
                    size_t count) const {
    Deviation deviation;
    Compare(memory, actual, phase, count, deviation);
    return deviation.wrong;
  }

 private:
  Pattern(DType dtype, const std::vector<double>& values, double tolerance);

  DType dtype_;
  std::vector<std::byte> period_;
  std::vector<double> values_;          // As stored.
  std::vector<double> squares_before_;  // Their running sum.
  double tolerance_;
};

}  // namespace fusecomm::tools
