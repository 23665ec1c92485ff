// Brings up a communicator's GPU side, and finds out whether it has SHARP.
#pragma once

#include <memory>

#include "comm/communicator.h"

namespace fusecomm {

// Collective. The ranks fail together, and the communicator stays usable for host memory. Each
// group has a unique id of its own, because a split can lose SHARP without a word.
absl::StatusOr<std::unique_ptr<Device>> StartDevice(Communicator& comm, int gpu, bool collnet,
                                                    const std::function<absl::Status()>& meanwhile);

// Collective. Runs a bucket-sized all-reduce on the open device. All ranks get one verdict.
struct Probed {
  sharp::Verdict verdict;
  bool unanimous;
};
absl::StatusOr<Probed> ProbeSharp(Communicator& comm, Device& device);

}  // namespace fusecomm
