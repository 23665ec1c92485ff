#include "tools/status/survey.h"

#include <algorithm>
#include <thread>

#include "absl/strings/str_join.h"
#include "comm/monitor/board_reader.h"

namespace fusecomm::tools {
namespace {

using std::chrono::milliseconds;
using Job = std::vector<CommView>;

bool HasRank(const CommView& comm, int rank) {
  return std::ranges::count(comm.ranks, rank, &RankView::rank) > 0;
}

// Each host shows its own ranks of a communicator.
void Merge(Job& job, CommView comm) {
  const auto known = std::ranges::find(job, comm.id, &CommView::id);
  if (known == job.end()) return job.push_back(std::move(comm));
  for (RankView& rank : comm.ranks) {
    if (!HasRank(*known, rank.rank)) known->ranks.push_back(std::move(rank));
  }
}

// A communicator belongs to the largest one with which it has a process in common.
std::vector<Job> GroupIntoJobs(const std::vector<BoardReader>& boards) {
  Job all;
  for (const BoardReader& board : boards) Merge(all, board.Read());
  std::ranges::sort(all, std::greater(), [](const CommView& comm) {
    return std::tuple(comm.pids.size(), !comm.is_group, comm.age_seconds);
  });
  std::vector<Job> jobs;
  std::map<uint64_t, size_t> job_of_process;
  for (CommView& comm : all) {
    size_t job = jobs.size();
    for (const uint64_t process : comm.runtime_ids) {
      if (job_of_process.contains(process)) job = std::min(job, job_of_process[process]);
    }
    for (const uint64_t process : comm.runtime_ids) job_of_process.emplace(process, job);
    if (job == jobs.size()) jobs.emplace_back();
    jobs[job].push_back(std::move(comm));
  }
  return jobs;
}

void KeepJobsUnder(int pid, std::vector<Job>& jobs) {
  std::map<int, int> parents;
  for (const ProcessInfo& process : ProcessesOfThisUser()) parents[process.pid] = process.parent;
  std::erase_if(jobs, [&](const Job& job) {
    return std::ranges::none_of(job[0].ranks, [&](const RankView& rank) {
      int above = rank.pid;
      while (above != pid && above != 0) above = parents[above];
      return above == pid;
    });
  });
}

std::string Describe(const Job& job) {
  const RankView alive = std::ranges::min(job[0].ranks, {}, &RankView::process);
  return absl::StrCat(alive.pid, " (", job[0].pids.size(), " ranks)");
}

void AddOtherHosts(Job& job, std::vector<BoardReader>& boards, Time start) {
  const auto is_whole = [&] { return job[0].ranks.size() == job[0].pids.size(); };
  if (is_whole()) return;
  BoardReader& board = *std::ranges::find(boards, job[0].id, &BoardReader::id);
  board.AskOtherHosts();
  const Time taken_by = Now() + milliseconds(400);
  while (!is_whole() && Now() < (board.IsBeingAnswered() ? start + milliseconds(1500) : taken_by)) {
    std::this_thread::sleep_for(milliseconds(50));
    for (CommView& comm : board.Answers()) Merge(job, std::move(comm));
  }
}

}  // namespace

absl::StatusOr<Job> SurveyJob(std::optional<int> pid) {
  const Time start = Now();
  std::vector<BoardReader> boards = BoardReader::FindAll();
  std::vector<Job> jobs = GroupIntoJobs(boards);
  if (pid) KeepJobsUnder(*pid, jobs);
  if (jobs.empty()) {
    return Error(absl::StatusCode::kNotFound, "you have no job ",
                 pid ? absl::StrCat("in or under process ", *pid) : "on this host",
                 " that has finished starting up");
  }
  if (jobs.size() > 1) {
    std::vector<std::string> choices;
    std::ranges::transform(jobs, std::back_inserter(choices), Describe);
    return Invalid("you have ", jobs.size(),
                   " jobs here; give the PID of one: ", absl::StrJoin(choices, ", "));
  }
  AddOtherHosts(jobs[0], boards, start);
  return std::move(jobs[0]);
}

}  // namespace fusecomm::tools
