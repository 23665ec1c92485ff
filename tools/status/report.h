// Works out from a job's communicators what each rank is doing, and who holds up the rest.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "comm/monitor/comm_view.h"

namespace fusecomm::tools {

struct RankReport {
  int rank;
  int pid;
  int host;
  std::string state = "silent";
  std::string failure;
  std::vector<std::string> last_calls;  // Oldest first, like the next.
  std::vector<std::string> pending_calls;
  double waited_seconds = 0;
};

struct JobReport {
  std::vector<RankReport> ranks;
  // Those at the end of the chains of waiting, or else those that wait for each other.
  std::vector<int> waiting_for;
  std::string summary;
};

// The first of `comms` numbers the ranks.
JobReport Analyse(std::span<const CommView> comms);

// "rank 3", or "ranks 0-2, 5". A long list is cut short.
std::string NameRanges(std::span<const int> ranks);

}  // namespace fusecomm::tools
