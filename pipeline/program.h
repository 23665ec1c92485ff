// A schedule with its transfers: what each rank posts between which of its steps. The runner
// executes this very value, the checker proves it, and the simulator times it.
#pragma once

#include <vector>

#include "pipeline/schedule.h"

namespace fusecomm::pipeline {

struct Mode {
  bool overlap = true;  // Otherwise a rank waits for what it has posted before it goes on.
  bool batch = false;   // What is posted together is one request.
  // Transfers are kernels, and a step that waits for the whole GPU waits for all that are posted.
  bool on_streams = false;
  bool dynamic_sizes = false;  // A receiver learns each size from the sender.
};

// The send or the recv of the output of `producer`.
struct P2pOp {
  Step producer;
  bool is_send;
};

// Sends and recvs that are posted together, just before the rank's step number `before`.
struct Posting {
  size_t before;
  std::vector<P2pOp> ops;
};

struct RankProgram {
  std::vector<Step> steps;
  std::vector<Posting> postings;
};

struct Program {
  // Refuses a schedule in which ranks would wait for each other's steps.
  static absl::StatusOr<Program> Create(const Shape& shape, Mode mode);

  Schedule schedule;
  Mode mode;
  std::vector<RankProgram> ranks;
};

}  // namespace fusecomm::pipeline
