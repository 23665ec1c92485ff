// Looks at a communicator's pending operations now and then, and gives up on those that cannot
// finish: because a rank that they need has gone, or because their deadline has passed.
#pragma once

#include <optional>

#include "comm/core/backend.h"
#include "comm/journal.h"
#include "comm/operation.h"

namespace fusecomm {

class Watchdog {
 public:
  Watchdog(int rank, int size, Duration timeout, Journal& journal)
      : rank_(rank), size_(size), timeout_(timeout), journal_(journal) {}

  // The communicator's failure, if it should fail now.
  absl::Status Patrol(Time now, const Pending& pending, Backend& backend);

 private:
  Duration TimeoutOf(const Operation& operation) const;
  void NoteWait(Time now, const Operation& waiting, const Backend& backend);
  absl::Status CheckDeparted(Time now, const Operation& operation, Backend& backend);
  absl::Status CheckDeadlines(Time now, const Pending& pending, Backend& backend);

  const int rank_;
  const int size_;
  const Duration timeout_;
  Journal& journal_;
  Time last_patrol_;
  std::optional<Time> roll_call_started_;
  uint64_t warned_of_ = 0;  // The sequence number of the last stall that was logged.

  // The operation that was found waiting after a rank had gone, and since when.
  struct Suspicion {
    uint64_t serial = 0;
    Time since;
  };
  Suspicion on_host_;
  Suspicion on_device_;
};

}  // namespace fusecomm
