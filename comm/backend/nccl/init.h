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
  // Only then can a caller be left to wait inside NCCL, or a stream be left to wait for the host.
  bool has_progress_thread;
  Duration timeout;
  // Runs while a caller waits for NCCL. It drives the engine, and fails once the communicator has.
  std::function<absl::Status()> meanwhile;
};

// NCCL can hang on a switch that misbehaves, so each step with SHARP has this long.
Duration TimeForSharp(const Options& options);

struct Standing {
  bool all_are_done = false;
  bool is_done_here = false;
  int first_done = 0;  // The group's size if none is.
};

// Collective. Asks `is_done` until it holds on all ranks, fails on one, or the time is up. The
// ranks keep in touch meanwhile, since one that fails or dies leaves the others waiting inside
// NCCL.
absl::StatusOr<Standing> AwaitAllRanks(ControlGroup& group, Duration timeout,
                                       absl::FunctionRef<absl::StatusOr<bool>()> is_done);

// Collective. Close the result. The ranks fail together, and the communicator stays usable for host
// memory. Each group has a unique id of its own, because a split can lose SHARP without a word.
absl::StatusOr<std::shared_ptr<Session>> StartSession(ControlGroup& group, const Options& options,
                                                      bool collnet);

}  // namespace fusecomm::nccl
