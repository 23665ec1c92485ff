// Brings up a NCCL communicator among the ranks of one of ours.
#pragma once

#include <memory>

#include "comm/backend/control_collectives.h"
#include "comm/backend/nccl/session.h"

namespace fusecomm::nccl {

struct Options {
  int gpu;  // Negative: the local rank's.
  int local_rank;
  bool reproducible;
  bool blocking;  // Only if another thread sees to deadlines while a caller is inside NCCL.
  Duration timeout;
  // Runs while a caller waits for NCCL. It drives the engine, and fails once the communicator has.
  std::function<absl::Status()> meanwhile;
};

// Collective. Close the result. The ranks fail together, and the communicator stays usable for host
// memory. Each group has a unique id of its own, because a split can lose SHARP without a word.
absl::StatusOr<std::shared_ptr<Session>> StartSession(ControlGroup& group, const Options& options,
                                                      bool collnet);

}  // namespace fusecomm::nccl
