// How the survivors of a failed communicator still reach each other, whoever is missing.
#pragma once

#include <string>
#include <vector>

#include "comm/membership/quorum.h"
#include "comm/os/status.h"

namespace fusecomm {

class OutOfBandChannel {
 public:
  enum class Reach : uint8_t {
    kReached,
    kSilent,  // So far.
    kBroken,  // Silent too, and its connection in the communicator was closed or reset.
    kCutOff,  // Closed or refused for good. It may still be alive, and going on without us.
  };

  virtual ~OutOfBandChannel() = default;

  // To every rank, this one included.
  virtual absl::Status Broadcast(std::string_view text) = 0;
  // What has arrived since the last call. Never waits.
  virtual std::vector<std::string> Collect() = 0;
  // Sees to it that what was broadcast reaches `ranks`, with no further call.
  virtual void Deliver(const std::vector<int>& ranks) = 0;

  virtual Reach ReachOf(int rank) const = 0;
  // Those that this rank has seen, or has been told of by a witness.
  virtual Deaths KnownDeaths() const = 0;
  // Leaves it where the witnesses of this rank's death will find it. Vote only if this succeeds.
  virtual absl::Status RecordVote(Vote vote) = 0;
};

}  // namespace fusecomm
