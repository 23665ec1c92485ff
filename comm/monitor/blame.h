// Works out which rank is at fault when an operation cannot finish.
#pragma once

#include <vector>

#include "comm/backend/failure_detector.h"
#include "comm/backend/operation.h"

namespace fusecomm {

// "rank 2 is gone ...", or what the network said if that rank may be alive.
std::string ExplainDeparture(int peer, const FailureDetector& detector);

// A failure if `batch` waits for a rank that has departed, and OK otherwise.
absl::Status BlameDeparted(const Operation& batch, int rank, int size, FailureDetector& detector);

// After a ping, for an operation that has waited for `timeout`.
absl::Status BlameLate(const Operation& operation, Duration timeout, int rank, int size,
                       const FailureDetector& detector);

}  // namespace fusecomm
