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
  Duration timeout;
  // Runs while a caller waits for NCCL. It drives the engine, and fails once the communicator has.
  std::function<absl::Status()> meanwhile;
};

// Collective. The ranks fail together, and the communicator stays usable for host memory. Each
// group has a unique id of its own, because a split can lose SHARP without a word.
absl::StatusOr<std::unique_ptr<Session>> StartSession(ControlGroup& group, const Options& options,
                                                      bool collnet);

}  // namespace fusecomm::nccl
