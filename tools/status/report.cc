#include "tools/status/report.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace fusecomm::tools {
namespace {

// Those that have not started the collective, or are in it but cannot go on.
std::vector<int> HoldingUp(const CommView& comm, uint64_t sequence) {
  std::vector<bool> is_absent(comm.pids.size(), true);
  std::vector<int> halted;
  for (const RankView& rank : comm.ranks) {
    is_absent[rank.rank] = rank.collectives < sequence;
    const auto is_needed = [sequence](const CallView& call) {
      return call.is_pending && call.sequence != 0 && call.sequence <= sequence;
    };
    if (rank.process != ProcessState::kRunning && std::ranges::any_of(rank.calls, is_needed))
      halted.push_back(rank.rank);
  }
  for (int rank = 0; rank < std::ssize(is_absent); ++rank) {
    if (is_absent[rank]) halted.push_back(rank);
  }
  return halted;
}

class Analysis {
 public:
  explicit Analysis(const CommView& world) : ended_(world.pids.size()) {
    for (int rank = 0; rank < std::ssize(world.pids); ++rank) {
      rank_of_process_[world.runtime_ids[rank]] = rank;
      report_.ranks.push_back({rank, world.pids[rank], world.hosts[rank]});
    }
    for (const RankView& view : world.ranks) {
      RankReport& rank = report_.ranks[view.rank];
      rank.pid = view.pid;
      rank.state = view.process == ProcessState::kStopped ? "stopped" : "busy";
      if (view.process == ProcessState::kGone) rank.state = view.has_left ? "left" : "dead";
    }
  }

  void Add(const CommView& comm, bool is_world) {
    std::vector<int> members;
    for (const uint64_t process : comm.runtime_ids) {
      if (!rank_of_process_.contains(process)) return;
      members.push_back(rank_of_process_[process]);
    }
    const std::string where = is_world ? "" : " in a group of " + NameRanges(members);
    std::map<uint64_t, std::vector<int>> holding_up;
    for (const RankView& view : comm.ranks) {
      RankReport& rank = report_.ranks[members[view.rank]];
      if (rank.failure.empty() && !view.failure.empty()) rank.failure = view.failure + where;
      bool is_first_collective = true;
      for (const CallView& call : view.calls) {
        if (!call.is_pending) {
          ended_[rank.rank][call.order] = call.text + where;
          continue;
        }
        rank.pending_calls.push_back(call.text + where);
        if (view.process != ProcessState::kRunning) continue;
        rank.state = "waiting";
        rank.waited_seconds = std::max(rank.waited_seconds, call.seconds);
        if (call.peer >= 0) NoteWait(rank.rank, members[call.peer]);
        if (call.sequence == 0 || !std::exchange(is_first_collective, false)) continue;
        if (!holding_up.contains(call.sequence))
          holding_up[call.sequence] = HoldingUp(comm, call.sequence);
        if (!holding_up[call.sequence].empty()) waiters_.insert(rank.rank);
      }
    }
    for (const auto& [sequence, ranks] : holding_up) {
      for (const int rank : ranks) awaited_.insert(members[rank]);
    }
  }

  JobReport Finish() {
    constexpr size_t kLastCalls = 3;
    for (RankReport& rank : report_.ranks) {
      std::map<uint64_t, std::string>& ended = ended_[rank.rank];
      while (ended.size() > kLastCalls) ended.erase(ended.begin());
      for (auto& [order, text] : ended) rank.last_calls.push_back(std::move(text));
      if (!rank.failure.empty() && (rank.state == "busy" || rank.state == "left"))
        rank.state = "failed";
    }
    std::ranges::set_difference(awaited_, waiters_, std::back_inserter(report_.waiting_for));
    report_.summary = Summary();
    if (report_.waiting_for.empty()) report_.waiting_for.assign(awaited_.begin(), awaited_.end());
    return std::move(report_);
  }

 private:
  void NoteWait(int waiter, int awaited) {
    waiters_.insert(waiter);
    awaited_.insert(awaited);
  }

  std::string Summary() const {
    if (waiters_.empty()) return "No rank is held up by another.";
    if (report_.waiting_for.empty()) {
      return absl::StrCat(
          "Perhaps a deadlock: ", NameRanges(std::vector(awaited_.begin(), awaited_.end())),
          awaited_.size() == 1 ? " waits for itself." : " wait for each other.");
    }
    std::map<std::string, std::vector<int>> by_state;
    for (const int rank : report_.waiting_for) by_state[report_.ranks[rank].state].push_back(rank);
    std::vector<std::string> culprits;
    culprits.reserve(by_state.size());
    for (const auto& [state, ranks] : by_state)
      culprits.push_back(absl::StrCat(NameRanges(ranks), " (", state, ")"));
    return absl::StrCat("R", NameRanges(std::vector(waiters_.begin(), waiters_.end())).substr(1),
                        waiters_.size() == 1 ? " waits for " : " wait for ",
                        absl::StrJoin(culprits, " and "), ".");
  }

  JobReport report_;
  std::map<uint64_t, int> rank_of_process_;
  std::vector<std::map<uint64_t, std::string>> ended_;  // By rank and order.
  std::set<int> waiters_;
  std::set<int> awaited_;
};

}  // namespace

JobReport Analyse(std::span<const CommView> comms) {
  Analysis analysis(comms[0]);
  for (const CommView& comm : comms) analysis.Add(comm, &comm == comms.data());
  return analysis.Finish();
}

std::string NameRanges(std::span<const int> ranks) {
  constexpr size_t kMostRanges = 6;
  std::vector<std::string> ranges;
  size_t next = 0;
  for (; next < ranks.size() && ranges.size() < kMostRanges; ++next) {
    const size_t first = next;
    while (next + 1 < ranks.size() && ranks[next + 1] == ranks[next] + 1) ++next;
    ranges.push_back(
        absl::StrCat(ranks[first], next > first ? absl::StrCat("-", ranks[next]) : ""));
  }
  return absl::StrCat(
      ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(ranges, ", "),
      next < ranks.size() ? absl::StrCat(" and ", ranks.size() - next, " more") : "");
}

}  // namespace fusecomm::tools
