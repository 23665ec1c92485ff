// The exchange that opens every collective across hosts: it compares the call's signature, and
// all-reduces a small payload on the way, in a number of steps that is logarithmic in the hosts.
#pragma once

#include <vector>

#include "comm/backend/hierarchical/hierarchy.h"

namespace fusecomm::hierarchical {

class SignatureExchange {
 public:
  explicit SignatureExchange(Hierarchy& hierarchy);

  // The largest payload.
  size_t capacity() const { return capacity_; }

  // Ends once all ranks have come with the same call; a difference fails the communicator.
  Task Run(const Call& call, uint64_t sequence, Levels levels, const std::byte* in, std::byte* out,
           size_t count);
  Task Run(const Call& call, uint64_t sequence);

 private:
  Task InLevels(const Call& call, uint64_t sequence, Levels levels, const std::byte* in,
                std::byte* out, size_t count);
  Task AmongLeaders(const Call& call, uint64_t sequence, kernels::Reduction reduction,
                    const std::byte* in, std::byte* out, size_t count);

  Hierarchy& hierarchy_;
  size_t capacity_;
  std::vector<std::byte> partial_;
  std::vector<std::byte> theirs_;  // A Signature, and then a partial result.
  Outstanding outstanding_;
};

}  // namespace fusecomm::hierarchical
