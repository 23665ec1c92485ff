#include "tools/launch/launch.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "comm/membership/secret.h"
#include "comm/os/machine.h"
#include "comm/os/socket.h"
#include "tools/launch/job.h"

namespace fusecomm::tools {
namespace {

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

void SetVariable(const char* name, const absl::AlphaNum& value) {
  setenv(name, absl::StrCat(value).c_str(), 1);
}

// Launchers of several hosts do not meet, so they can only share the user's key.
absl::Status ProvideSecret(int hosts) {
  if (!IsBlank(EnvironmentVariable("FUSECOMM_SECRET").value_or(""))) return absl::OkStatus();
  FUSECOMM_ASSIGN_OR_RETURN(const std::string secret,
                            hosts > 1 ? SecretOfUser() : Key::Random().Hex());
  SetVariable("FUSECOMM_SECRET", secret);
  return absl::OkStatus();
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

absl::StatusOr<JobEnd> LaunchRanks(const LaunchOptions& options, const std::function<int()>& body) {
  FUSECOMM_RETURN_IF_ERROR(WithContext("FUSECOMM_SECRET is not set", ProvideSecret(options.hosts)));
  FUSECOMM_ASSIGN_OR_RETURN(ReservedPort rendezvous, ReserveLoopbackPort());
  FUSECOMM_ASSIGN_OR_RETURN(Witness witness, Witness::Open());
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

  Descriptor signal_reader(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!signal_reader.valid()) return ErrnoError("watch for signals");
  Job job(std::move(signal_reader), witness);
  const pid_t launcher = getpid();
  const std::string address = options.hosts > 1 ? JoinHostPort(options.first_host, options.port)
                                                : JoinHostPort("127.0.0.1", rendezvous.port);
  const int first_rank = options.host * options.ranks;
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
    if (options.bind) BindToShare(cores, rank - first_rank, options.ranks);
    SetVariable("FUSECOMM_RANK", rank);
    SetVariable("FUSECOMM_WORLD_SIZE", options.hosts * options.ranks);
    SetVariable("FUSECOMM_LOCAL_RANK", rank - first_rank);
    SetVariable("FUSECOMM_LOCAL_SIZE", options.ranks);
    SetVariable("FUSECOMM_RENDEZVOUS", address);
    SetVariable(kWitnessVariable, witness.address());
    if (joins) {
      // The first host may be this one, with no rank left.
      std::string addresses = address;
      for (const std::string& host :
           options.hosts > 1 ? witness.other_hosts() : std::vector<std::string>())
        absl::StrAppend(&addresses, ",", JoinHostPort(host, options.port));
      SetVariable("FUSECOMM_JOIN", addresses);
    }
    std::exit(body());
  };
  for (int rank = first_rank; rank < first_rank + options.ranks; ++rank) {
    if (const absl::Status status = start(rank, /*joins=*/false); !status.ok()) {
      job.End();
      return status;
    }
  }
  if (!options.respawns) return job.Supervise();
  job.Tolerate(options.hosts > 1, [&, left = *options.respawns](const JobEnd& loss) mutable {
    const bool again = left-- > 0 && start(loss.failed_rank, /*joins=*/true).ok();
    std::fprintf(stderr, "fusecomm: %s; %s\n", loss.Describe().c_str(),
                 again ? "it is started again" : "the others go on without it");
  });
  return job.Supervise();
}

}  // namespace fusecomm::tools
