// A host's partial sum of integers could overflow, so their average is a sum of wider values.
#pragma once

#include <vector>

#include "comm/core/call.h"

namespace fusecomm::hierarchical {

class WideAverage {
 public:
  // `call` must outlive it.
  WideAverage(const Call& call, int rank, int size);

  const Call& sum() const { return sum_; }
  // Once sum() has run, writes the call's output.
  void Narrow() const;

 private:
  const Call& call_;
  const int size_;
  const size_t words_;  // For each element.
  std::vector<size_t> counts_;
  std::vector<int64_t> in_;
  std::vector<int64_t> out_;
  Call sum_;
};

}  // namespace fusecomm::hierarchical
