// For a loop that cannot catch an exception, and rolls back instead: the calls whose wait returns
// although a rank is lost. Their floating-point results are then NaN.
#pragma once

#include <atomic>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace fusecomm::pytorch {

struct Excuses {
  static bool Cover(c10d::OpType type) {
    using enum c10d::OpType;
    return type == BARRIER ? for_reductions || is_outside
                           : for_reductions && (type == ALLREDUCE || type == REDUCE);
  }

  // And for barriers.
  static inline std::atomic<bool> for_reductions = false;
  // The process has no peers yet. Barriers are excused, and what is not is refused.
  static inline std::atomic<bool> is_outside = false;
  static inline std::atomic<bool> were_used = false;
};

}  // namespace fusecomm::pytorch
