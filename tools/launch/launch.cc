#include "tools/launch/launch.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "comm/os/machine.h"
#include "comm/os/socket.h"

namespace fusecomm::tools {
namespace {

using std::chrono::milliseconds;

// After a failure, the other ranks get this long to report what they saw, then SIGTERM, then
// SIGKILL.
constexpr milliseconds kTimeToReport(1000);
constexpr milliseconds kTimeToTerminate(2000);

// Hardware threads of one core come together, so that a share holds whole cores.
std::vector<int> CoresByPosition() {
  std::vector<std::pair<int, int>> by_first_sibling;
  for (const int core : AllowedCores()) {
    int first = core;
    std::ifstream(
        absl::StrCat("/sys/devices/system/cpu/cpu", core, "/topology/thread_siblings_list")) >>
        first;
    by_first_sibling.emplace_back(first, core);
  }
  std::ranges::sort(by_first_sibling);
  std::vector<int> cores(by_first_sibling.size());
  std::ranges::transform(by_first_sibling, cores.begin(), &std::pair<int, int>::second);
  return cores;
}

void BindToShare(const std::vector<int>& cores, size_t rank, size_t ranks) {
  if (ranks > cores.size()) return;
  cpu_set_t share;
  CPU_ZERO(&share);
  for (size_t i = rank * cores.size() / ranks; i < (rank + 1) * cores.size() / ranks; ++i)
    CPU_SET(cores[i], &share);
  sched_setaffinity(0, sizeof(share), &share);
}

// The ranks and all that they started. As a subreaper, we stay the ancestor even of their orphans.
std::vector<pid_t> Descendants() {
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
  std::vector<pid_t> found = {getpid()};
  for (size_t i = 0; i < found.size(); ++i) {
    const auto [first, last] = children.equal_range(found[i]);
    for (auto child = first; child != last; ++child) found.push_back(child->second);
  }
  found.erase(found.begin());
  return found;
}

class Job {
 public:
  explicit Job(const sigset_t& signals) : signals_(signals), earlier_(Descendants()) {}

  void Add(pid_t pid, int rank) { running_[pid] = rank; }
  // From now on, it is told of each rank that fails while others go on.
  void Tolerate(std::function<void(const JobEnd&)> on_loss) { on_loss_ = std::move(on_loss); }

  JobEnd Supervise() {
    while (!running_.empty() && end_.ok()) HandleNextSignal(Time::max());
    if (end_.ok()) return end_;
    if (end_.interrupt == 0) WaitForRanks(kTimeToReport);
    End();
    return end_;
  }

  void End() {
    SignalAll(SIGTERM);
    SignalAll(SIGCONT);
    WaitForRanks(kTimeToTerminate);
    SignalAll(SIGKILL);
    while (!running_.empty()) HandleNextSignal(Time::max());
  }

 private:
  void SignalAll(int signal) const {
    std::vector<pid_t> targets = Descendants();
    if (targets.empty())
      std::ranges::transform(running_, std::back_inserter(targets),
                             [](const auto& rank) { return rank.first; });
    for (const pid_t pid : targets) {
      if (std::ranges::find(earlier_, pid) == earlier_.end()) kill(pid, signal);
    }
  }

  void WaitForRanks(Duration patience) {
    for (const Time until = Now() + patience; !running_.empty() && Now() < until;)
      HandleNextSignal(until);
  }

  void HandleNextSignal(Time until) {
    const std::chrono::nanoseconds left =
        std::clamp<Duration>(until - Now(), {}, milliseconds(999));
    const timespec timeout{.tv_nsec = left.count()};
    siginfo_t info{};
    const int signal = sigtimedwait(&signals_, &info, &timeout);
    if (signal > 0 && signal != SIGCHLD && end_.ok()) end_.interrupt = signal;
    // Signals merge, and the one that is kept is that of the first child to end.
    if (signal == SIGCHLD) Reap(info.si_pid);
    while (Reap(-1)) {
    }
  }

  bool Reap(pid_t wanted) {
    int status = 0;
    const pid_t pid = waitpid(wanted, &status, WNOHANG);
    const auto rank = running_.extract(pid);
    if (rank.empty() || !end_.ok()) return pid > 0;
    const JobEnd failure{.failed_rank = rank.mapped(),
                         .exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 0,
                         .signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0};
    const bool was_too_late = on_loss_ && failure.exit_code == kExitTooLate && first_loss_;
    if (status == 0) {
      any_finished_ = true;
    } else if (any_finished_) {
      if (!was_too_late) end_ = failure;
    } else if (const bool goes_on = on_loss_ && !running_.empty(); !goes_on) {
      end_ = first_loss_.value_or(failure);
    } else if (!was_too_late) {
      first_loss_ = first_loss_.value_or(failure);
      on_loss_(failure);
    }
    return true;
  }

  sigset_t signals_;
  std::vector<pid_t> earlier_;  // Children from before the job, as a shell's exec leaves them.
  std::map<pid_t, int> running_;
  JobEnd end_;
  std::function<void(const JobEnd&)> on_loss_;
  std::optional<JobEnd> first_loss_;
  bool any_finished_ = false;
};

void SetVariable(const char* name, const absl::AlphaNum& value) {
  setenv(name, absl::StrCat(value).c_str(), 1);
}

}  // namespace

std::string JobEnd::Describe() const {
  if (interrupt != 0)
    return absl::StrCat("interrupted by signal ", interrupt, " (", strsignal(interrupt), ")");
  if (signal != 0)
    return absl::StrCat("rank ", failed_rank, " was killed by signal ", signal, " (",
                        strsignal(signal), ")");
  return absl::StrCat("rank ", failed_rank, " exited with status ", exit_code);
}

absl::StatusOr<JobEnd> LaunchRanks(int ranks, bool bind, const std::function<int()>& body,
                                   std::optional<int> respawns) {
  FUSECOMM_ASSIGN_OR_RETURN(ReservedPort rendezvous, ReserveLoopbackPort());
  const std::vector<int> cores = CoresByPosition();
  sigset_t signals;
  sigset_t original;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (signal != SIGHUP || action.sa_handler != SIG_IGN)
      sigaddset(&signals, signal);  // For nohup.
  }
  std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &signals, &original);
  const absl::Cleanup unblock = [&] { sigprocmask(SIG_SETMASK, &original, nullptr); };
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  std::fflush(nullptr);

  Job job(signals);
  if (!EnvironmentVariable("FUSECOMM_SECRET"))
    SetVariable("FUSECOMM_SECRET", absl::StrCat(absl::Hex(RandomIdentity(), absl::kZeroPad16),
                                                absl::Hex(RandomIdentity(), absl::kZeroPad16)));
  const pid_t launcher = getpid();
  const std::string address = absl::StrCat("127.0.0.1:", rendezvous.port);
  const auto start = [&](int rank, bool joins) {
    const pid_t pid = fork();
    if (pid < 0) return ErrnoError("start another rank");
    if (pid > 0) {
      job.Add(pid, rank);
      return absl::OkStatus();
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != launcher) _exit(1);
    sigprocmask(SIG_SETMASK, &original, nullptr);
    rendezvous.holder = {};
    if (bind) BindToShare(cores, rank, ranks);
    for (const char* name : {"FUSECOMM_RANK", "FUSECOMM_LOCAL_RANK"}) SetVariable(name, rank);
    for (const char* name : {"FUSECOMM_WORLD_SIZE", "FUSECOMM_LOCAL_SIZE"})
      SetVariable(name, ranks);
    SetVariable("FUSECOMM_RENDEZVOUS", address);
    if (joins) SetVariable("FUSECOMM_JOIN", address);
    std::exit(body());
  };
  for (int rank = 0; rank < ranks; ++rank) {
    if (const absl::Status status = start(rank, /*joins=*/false); !status.ok()) {
      job.End();
      return status;
    }
  }
  if (!respawns) return job.Supervise();
  job.Tolerate([&, left = *respawns](const JobEnd& loss) mutable {
    const bool again = left-- > 0 && start(loss.failed_rank, /*joins=*/true).ok();
    std::fprintf(stderr, "fusecomm: %s; %s\n", loss.Describe().c_str(),
                 again ? "it is started again" : "the others go on without it");
  });
  return job.Supervise();
}

}  // namespace fusecomm::tools
