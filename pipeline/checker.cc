#include "pipeline/checker.h"

#include <algorithm>
#include <map>
#include <span>

#include "pipeline/simulator.h"

namespace fusecomm::pipeline {
namespace {

// Without tags, the nth send on a connection meets its nth recv.
absl::Status CheckMatching(const Program& program) {
  struct Connection {
    std::vector<Step> sent;
    std::vector<Step> expected;
  };
  const Schedule& schedule = program.schedule;
  std::map<std::tuple<int, int, bool>, Connection> connections;
  for (const RankProgram& rank : program.ranks) {
    for (const Posting& posting : rank.postings) {
      for (const auto& [producer, is_send] : posting.ops) {
        if (is_send && std::ranges::count(std::span(rank.steps)
                                              .first(posting.before)
                                              .last(std::min<size_t>(posting.before, 2)),
                                          producer) == 0) {
          return Invalid("rank ", schedule.RankOf(producer),
                         " would send what it has not just computed");
        }
        const int receiver = schedule.RankOf(schedule.TargetOf(producer).value_or(producer));
        Connection& connection =
            connections[{schedule.RankOf(producer), receiver,
                         !program.mode.batch && schedule.SendsToNext(producer)}];
        (is_send ? connection.sent : connection.expected).push_back(producer);
      }
    }
  }
  for (const auto& [ends, connection] : connections) {
    if (connection.sent == connection.expected) continue;
    return Invalid("rank ", std::get<1>(ends), " would receive from rank ", std::get<0>(ends),
                   " in another order than that sends");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Check(const Program& program) {
  FUSECOMM_RETURN_IF_ERROR(CheckMatching(program));
  return Simulate(program, {}, /*one_at_a_time=*/true).status();
}

}  // namespace fusecomm::pipeline
