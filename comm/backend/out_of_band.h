// How the survivors of a failed communicator still reach each other, whoever is missing.
#pragma once

#include <string>
#include <vector>

#include "comm/os/status.h"

namespace fusecomm {

class OutOfBandChannel {
 public:
  virtual ~OutOfBandChannel() = default;

  // To every rank, this one included.
  virtual absl::Status Broadcast(std::string_view text) = 0;
  // What has arrived since the last call. Never waits.
  virtual std::vector<std::string> Collect() = 0;
  // Only on evidence of its death. One that cannot be reached may be going on without us.
  virtual bool IsGone(int rank) const = 0;
  // Sees to it that what was broadcast reaches `ranks`, with no further call.
  virtual void Deliver(const std::vector<int>& ranks) = 0;
};

}  // namespace fusecomm
