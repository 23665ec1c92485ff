// Looks at a communicator's pending operations now and then, and gives up on those that cannot
// finish: because a rank that they need has gone, or because their deadline has passed.
#pragma once

#include <optional>

#include "comm/backend/backend.h"
#include "comm/backend/failure_detector.h"
#include "comm/monitor/counters.h"
#include "comm/monitor/logger.h"

namespace fusecomm {

class Watchdog {
 public:
  Watchdog(int rank, int size, Duration timeout, Counters& counters, const Logger& log)
      : rank_(rank), size_(size), timeout_(timeout), counters_(counters), log_(log) {}

  // The communicator's failure, if it should fail now.
  absl::Status CheckHealth(Time now, std::span<const Pending* const> all,
                           FailureDetector& detector);
  Duration TimeoutOf(const Operation& operation) const;

 private:
  void Postpone(Duration gap, std::span<const Pending* const> all);
  void NoteWait(Time now, const Operation* waiting, const Backend& backend);
  absl::Status CheckDeparted(Time now, Operation& running, const Backend& backend,
                             FailureDetector& detector) const;
  absl::Status CheckDeadlines(Time now, std::span<const Pending* const> all,
                              FailureDetector& detector);

  const int rank_;
  const int size_;
  const Duration timeout_;
  Counters& counters_;
  const Logger& log_;
  Time last_check_;
  std::optional<Time> pinged_at_;
  uint64_t warned_of_ = 0;  // The serial number of the last stall that was logged.
};

}  // namespace fusecomm
