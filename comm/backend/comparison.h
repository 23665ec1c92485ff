// Checks over the host's path that the ranks agree on an operation whose own back end cannot tell.
// It runs beside that operation, under the same number, and opens its gate if they do.
#pragma once

#include <vector>

#include "comm/backend/operation.h"

namespace fusecomm {

class Comparison final : public Operation {
 public:
  // `original` owns this.
  Comparison(Operation& original, int rank);

  // Once it has succeeded as an operation: what only this rank can find wrong.
  absl::Status Conclude();

 private:
  struct Outline {
    uint64_t bytes;
    uint64_t tag;
    uint64_t dtype;
  };

  absl::Status CheckCounts() const;
  absl::Status CheckMessages() const;

  const int rank_;
  const CallOptions options_;
  Call call_;
  std::vector<size_t> announced_counts_;
  std::vector<Outline> outlines_;  // Of the sends here, and of those that meet the recvs.
  std::vector<Transfer> transfers_;
};

}  // namespace fusecomm
