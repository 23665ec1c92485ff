// Collectives that are small enough to travel with their barrier. Most of their time is overhead,
// so they are two plain calls, which a blocking caller makes without a task.
#pragma once

#include <vector>

#include "comm/backend/shm/group.h"

namespace fusecomm::shm {

class OneShot {
 public:
  explicit OneShot(Group& group) : group_(group), sources_(group.size()) {}

  // Arrives at the barrier with this rank's data. False, with no effect, if the call is too large.
  bool Begin(const Call& call, uint64_t sequence);
  // Once all ranks agree.
  void Finish(const Call& call);

  // Reduces the payloads of the last barrier, with `own` for this rank's, into `out`.
  void ReducePayloads(const kernels::Reduction& reduction, const std::byte* own, std::byte* out,
                      size_t count);

 private:
  bool Sends(const Call& call) const;
  // What `sender` has for this rank.
  const std::byte* CellFrom(int sender) const;
  const std::byte* OwnCell(const Call& call) const;

  Group& group_;
  std::vector<const std::byte*> sources_;
  // Of the call that has begun. With a cell for each other rank, or else one for all.
  bool personal_ = false;
  size_t cell_bytes_ = 0;
  size_t payload_bytes_ = 0;
  kernels::Reduction reduction_{};
};

}  // namespace fusecomm::shm
