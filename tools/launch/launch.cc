#include "tools/launch/launch.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "comm/bootstrap/launcher.h"
#include "comm/membership/secret.h"
#include "comm/os/machine.h"
#include "comm/os/socket.h"
#include "tools/launch/cores.h"
#include "tools/launch/job.h"

namespace fusecomm::tools {
namespace {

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
  const CoreShares cores(options.ranks);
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
  const auto bind = [&](pid_t process, int rank) {
    if (options.bind) cores.Bind(process, rank - first_rank);
  };
  const auto join_addresses = [&] {
    // The first host may be this one, with no rank left.
    std::string addresses = address;
    for (const std::string& host :
         options.hosts > 1 ? witness.other_hosts() : std::vector<std::string>())
      absl::StrAppend(&addresses, ",", JoinHostPort(host, options.port));
    return addresses;
  };
  const auto place_of = [&](int rank) {
    return Variables{{"FUSECOMM_RANK", absl::StrCat(rank)},
                     {"FUSECOMM_LOCAL_RANK", absl::StrCat(rank - first_rank)}};
  };
  const auto start = [&](int rank, const Variables& variables,
                         int inherited) -> absl::StatusOr<pid_t> {
    const pid_t pid = fork();
    if (pid < 0) return ErrnoError("start another rank");
    if (pid > 0) return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != launcher) _exit(1);
    sigprocmask(SIG_SETMASK, &original, nullptr);
    rendezvous.holder = {};
    bind(getpid(), rank);
    if (inherited >= 0) fcntl(inherited, F_SETFD, 0);
    for (const char* outer : {"FUSECOMM_RANK", "FUSECOMM_LOCAL_RANK", kSpareVariable})
      unsetenv(outer);
    SetVariable("FUSECOMM_WORLD_SIZE", options.hosts * options.ranks);
    SetVariable("FUSECOMM_LOCAL_SIZE", options.ranks);
    SetVariable("FUSECOMM_RENDEZVOUS", address);
    SetVariable("FUSECOMM_SPARES", options.spares);
    SetVariable(kWitnessVariable, witness.address());
    for (const auto& [name, value] : variables) SetVariable(name.c_str(), value);
    std::exit(body());
  };
  Replacements replacements(options, {start, bind, place_of, join_addresses});
  for (int rank = first_rank; rank < first_rank + options.ranks; ++rank) {
    const absl::StatusOr<pid_t> pid = replacements.StartFirst(rank);
    if (!pid.ok()) {
      job.End();
      return pid.status();
    }
    job.Add(*pid, rank);
  }
  if (options.respawns || options.spares > 0) job.Tolerate(options.hosts > 1, replacements);
  return job.Supervise();
}

}  // namespace fusecomm::tools
