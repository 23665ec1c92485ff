// Looks at a communicator's pending operations now and then, and gives up on those that cannot
// finish: because a rank that they need has gone, or because their deadline has passed.
#pragma once

#include <optional>

#include "comm/backend/backend.h"
#include "comm/backend/operation.h"
#include "comm/monitor/flight_recorder.h"

namespace fusecomm {

class Watchdog {
 public:
  Watchdog(int rank, int size, Duration timeout, FlightRecorder& recorder)
      : rank_(rank), size_(size), timeout_(timeout), recorder_(recorder) {}

  // The communicator's failure, if it should fail now.
  absl::Status CheckHealth(Time now, const Pending& pending, Backend& backend);

 private:
  Duration TimeoutOf(const Operation& operation) const;
  void NoteWait(Time now, const Operation& waiting, const Backend& backend);
  absl::Status CheckDeparted(Time now, const Operation& operation, Backend& backend);
  absl::Status CheckDeadlines(Time now, const Pending& pending, Backend& backend);

  const int rank_;
  const int size_;
  const Duration timeout_;
  FlightRecorder& recorder_;
  Time last_check_;
  std::optional<Time> pinged_at_;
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
