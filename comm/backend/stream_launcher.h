// For a back end whose operations are put on a stream by the thread that starts them.
#pragma once

#include <memory>

#include "comm/backend/operation.h"

namespace fusecomm {

class StreamLauncher {
 public:
  // ---- On the caller's thread, without the engine's lock. ----

  // Before an operation joins the queue: refuses what it cannot do, with no effect, or else opens.
  virtual absl::Status Prepare(Operation& operation) = 0;
  // After it has joined. A failure is the communicator's, and is Backend::Run()'s to report.
  virtual absl::Status Enqueue(const std::shared_ptr<Operation>& operation) = 0;

  // ---- Under the engine's lock. ----

  // A captured operation that a graph is running just now, if there is one.
  virtual Operation* RunningReplay() = 0;
  // The communicator has just failed. Backend::Leave() follows, perhaps much later.
  virtual void NoteFailure(const absl::Status& failure) = 0;

 protected:
  ~StreamLauncher() = default;
};

}  // namespace fusecomm
