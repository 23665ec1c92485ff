#include <catch2/catch_test_macros.hpp>

#include "absl/strings/str_cat.h"
#include "tools/status/screen.h"

namespace fusecomm::tools {
namespace {

// Each rank waits for a message from the one before it.
CommView Ring(int size) {
  CommView comm;
  for (int rank = 0; rank < size; ++rank) {
    const int peer = (rank + size - 1) % size;
    comm.runtime_ids.push_back(rank);
    comm.pids.push_back(5000 + rank);
    comm.hosts.push_back(rank / 8);
    comm.ranks.push_back(
        {.rank = rank,
         .pid = 5000 + rank,
         .calls = {
             {.text = absl::StrCat("recv from rank ", peer), .is_pending = true, .peer = peer}}});
  }
  return comm;
}

TEST_CASE("a thousand ranks that each wait for another fit a screen, with the culprit first") {
  CommView comm = Ring(1000);
  comm.ranks[617].process = ProcessState::kStopped;
  const JobReport report = Analyse({&comm, 1});
  const std::string screen = Screen(report);
  CHECK(report.waiting_for == std::vector{617});
  CHECK(
      screen.starts_with("Ranks 0-616, 618-999 wait for rank 617 (stopped).\n\n"
                         "rank 617: stopped (pid 5617 on host 77)\n"));
  CHECK(std::ranges::count(screen, '\n') < 10);
}

TEST_CASE("ranks that were not seen are silent, and hold up a collective") {
  CommView comm = Ring(16);
  comm.ranks.resize(8);
  for (RankView& rank : comm.ranks) {
    rank.collectives = 3;
    rank.calls = {{.text = "barrier", .is_pending = true, .sequence = 3}};
  }
  CHECK(Analyse({&comm, 1}).summary == "Ranks 0-7 wait for ranks 8-15 (silent).");
}

TEST_CASE("a circle of waiting is called a deadlock") {
  const CommView comm = Ring(3);
  const JobReport report = Analyse({&comm, 1});
  CHECK(report.summary == "Perhaps a deadlock: ranks 0-2 wait for each other.");
  CHECK(report.waiting_for == std::vector{0, 1, 2});
}

}  // namespace
}  // namespace fusecomm::tools
