// Starts an operation on a stream.
#pragma once

#include "comm/queue/dispatcher.h"

namespace fusecomm {

// On the caller's thread, once `launcher` has prepared it. Only a captured operation, which the
// queue never sees, can fail here; that failure is the communicator's.
absl::Status LaunchOnStream(Engine& engine, Dispatcher& dispatcher, StreamLauncher& launcher,
                            const std::shared_ptr<Operation>& operation, int rank);

}  // namespace fusecomm
