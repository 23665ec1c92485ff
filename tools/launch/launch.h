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

struct LaunchOptions {
  int ranks = 0;     // On this host.
  bool bind = true;  // Each to its share of the cores, if they fit.
  // With this, a rank that fails while others run does not fail the job. That many of them are
  // started again, with FUSECOMM_JOIN.
  std::optional<int> respawns;
  // The same, with so many processes started ahead. Without `respawns`, replacements.h has the
  // limit.
  int spares = 0;

  // Every host has a launcher of its own, and as many ranks.
  int hosts = 1;
  int host = 0;
  // The rendezvous, for several hosts.
  std::string first_host;
  int port = 0;
};

// Forks this host's ranks, each with the FUSECOMM_* variables of its place. Each exits with what
// `body` returns. The caller must have no threads.
absl::StatusOr<JobEnd> LaunchRanks(const LaunchOptions& options, const std::function<int()>& body);

}  // namespace fusecomm::tools
