// Starts local ranks, and ends them all when one fails or the user interrupts.
#pragma once

#include <functional>
#include <optional>

#include "comm/os/status.h"

namespace fusecomm::tools {

inline constexpr int kMaxLaunchedRanks = 256;

// Of a process that was started again, but found the job over. It is sysexits.h's EX_TEMPFAIL.
inline constexpr int kExitTooLate = 75;

struct JobEnd {
  int interrupt = 0;     // The signal that ended the launcher's wait, if any.
  int failed_rank = -1;  // The first to fail, if any.
  int exit_code = 0;     // Its exit code, or
  int signal = 0;        // the signal that killed it.

  bool ok() const { return interrupt == 0 && failed_rank < 0; }
  // "rank 2 was killed by signal 9 (Killed)"
  std::string Describe() const;
};

// Forks `ranks` processes, each with the FUSECOMM_* variables of its rank, and with its share of
// the cores if `bind` and they fit. Each exits with what `body` returns. The caller must have no
// threads.
//
// With `respawns`, a rank that fails while others run does not fail the job. That many of them are
// started again, with FUSECOMM_JOIN.
absl::StatusOr<JobEnd> LaunchRanks(int ranks, bool bind, const std::function<int()>& body,
                                   std::optional<int> respawns = std::nullopt);

}  // namespace fusecomm::tools
