#include "tools/launch/job.h"

#include <sys/signalfd.h>
#include <sys/wait.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "absl/strings/numbers.h"

namespace fusecomm::tools {
namespace {

using std::chrono::milliseconds;

// After a failure, the other ranks get this long to report what they saw, then SIGTERM, then
// SIGKILL.
constexpr milliseconds kTimeToReport(1000);
constexpr milliseconds kTimeToTerminate(2000);
// For other hosts to hear that this one's ranks have ended.
constexpr milliseconds kTimeToVouch(10'000);

// The ranks and all that they started. As a subreaper, we stay the ancestor even of their orphans.
std::vector<pid_t> Descendants() {
  std::vector<pid_t> tree = ProcessTree(getpid());
  tree.erase(tree.begin());
  return tree;
}

}  // namespace

std::vector<pid_t> ProcessTree(pid_t root) {
  std::multimap<pid_t, pid_t> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    pid_t pid = 0;
    if (!absl::SimpleAtoi(entry.path().filename().string(), &pid)) continue;
    std::string stat;
    std::getline(std::ifstream(entry.path() / "stat"), stat, '\0');
    char state = 0;
    pid_t parent = 0;
    if (std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent)
      children.emplace(parent, pid);
  }
  std::vector<pid_t> found = {root};
  for (size_t i = 0; i < found.size(); ++i) {
    const auto [first, last] = children.equal_range(found[i]);
    for (auto child = first; child != last; ++child) found.push_back(child->second);
  }
  return found;
}

Job::Job(Descriptor signals, Witness& witness)
    : signals_(std::move(signals)), witness_(witness), earlier_(Descendants()) {}

JobEnd Job::Supervise() {
  while (!running_.empty() && end_.ok()) {
    if (replacements_ != nullptr && !any_finished_) replacements_->KeepSpares();
    HandleNextEvent(Time::max());
  }
  if (end_.ok() && !any_finished_) end_ = first_loss_.value_or(end_);
  if (!end_.ok()) {
    if (end_.interrupt == 0) WaitForRanks(kTimeToReport);
    End();
  }
  witness_.Advance();
  for (const Time until = Now() + kTimeToVouch;
       witness_.is_reporting() && Now() < until && !HandleNextEvent(until);) {
  }
  return end_;
}

void Job::End() {
  SignalAll(SIGTERM);
  SignalAll(SIGCONT);
  WaitForRanks(kTimeToTerminate);
  SignalAll(SIGKILL);
  while (!running_.empty()) HandleNextEvent(Time::max());
}

void Job::SignalAll(int signal) const {
  std::vector<pid_t> targets = Descendants();
  if (targets.empty())
    std::ranges::transform(running_, std::back_inserter(targets),
                           [](const auto& rank) { return rank.first; });
  for (const pid_t pid : targets) {
    if (std::ranges::find(earlier_, pid) == earlier_.end()) kill(pid, signal);
  }
}

void Job::WaitForRanks(Duration patience) {
  for (const Time until = Now() + patience; !running_.empty() && Now() < until;)
    HandleNextEvent(until);
}

bool Job::HandleNextEvent(Time until) {
  std::vector<pollfd> watched = {{.fd = signals_.get(), .events = POLLIN}};
  until = std::min({until, witness_.AddAwaited(watched), Now() + milliseconds(1000)});
  PollUntil(watched, until);
  witness_.Advance();
  signalfd_siginfo info{};
  std::ignore = read(signals_.get(), &info, sizeof(info));
  const auto signal = static_cast<int>(info.ssi_signo);
  const bool is_interrupt = signal > 0 && signal != SIGCHLD;
  if (is_interrupt && end_.ok()) end_.interrupt = signal;
  // Signals merge, and the one that is kept is that of the first child to end.
  if (signal == SIGCHLD) Reap(static_cast<pid_t>(info.ssi_pid));
  while (Reap(-1)) {
  }
  return is_interrupt;
}

bool Job::Reap(pid_t wanted) {
  int status = 0;
  const pid_t pid = waitpid(wanted, &status, WNOHANG);
  const auto rank = running_.extract(pid);
  const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  if (rank.empty() && replacements_ != nullptr) replacements_->NoteEnd(pid, signal);
  if (rank.empty() || !end_.ok()) return pid > 0;
  const JobEnd failure{.failed_rank = rank.mapped(),
                       .exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 0,
                       .signal = signal};
  const bool was_too_late = failure.exit_code == kExitTooLate && first_loss_;
  const bool others_go_on = replacements_ != nullptr && (has_other_hosts_ || !running_.empty());
  if (status == 0) {
    any_finished_ = true;
  } else if (any_finished_ || witness_.has_job_given_up()) {
    if (!was_too_late) end_ = failure;
  } else if (!others_go_on) {
    end_ = first_loss_.value_or(failure);
  } else if (!was_too_late) {
    first_loss_ = first_loss_.value_or(failure);
    if (const std::optional<pid_t> next = replacements_->Replace(failure))
      Add(*next, failure.failed_rank);
  }
  return true;
}

}  // namespace fusecomm::tools
