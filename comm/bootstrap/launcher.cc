#include "comm/bootstrap/launcher.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "absl/strings/numbers.h"
#include "comm/bootstrap/bootstrap.h"
#include "comm/os/machine.h"

namespace fusecomm {
namespace {

std::string Text(const char* variable) { return EnvironmentVariable(variable).value_or(""); }

// Without the count of restarts, which torchrun keeps for each node.
std::string TorchrunJob() {
  return absl::StrCat(Text("TORCHELASTIC_RUN_ID"), "/", Text("MASTER_PORT"));
}

// Hydra names no job, but on one host all its ranks hold a socket to the same proxy.
std::string HydraJob() {
  int fd = -1;
  ucred proxy{.pid = getppid()};
  socklen_t length = sizeof(proxy);
  if (absl::SimpleAtoi(Text("PMI_FD"), &fd))
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &proxy, &length);
  return Text("MPI_LOCALNRANKS") == Text("PMI_SIZE") ? absl::StrCat(proxy.pid) : "";
}

struct Launcher {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  std::string (*job)();
};

constexpr auto kLaunchers = std::to_array<Launcher>({
    {"FUSECOMM_RANK", "FUSECOMM_WORLD_SIZE", "FUSECOMM_LOCAL_RANK", "FUSECOMM_LOCAL_SIZE",
     [] { return std::string(); }},
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", TorchrunJob},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE", [] { return Text("PMIX_NAMESPACE"); }},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", HydraJob},
    // Tasks per node read like "4(x2),3", so they equal the size only on a single node.
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE",
     [] { return absl::StrCat(Text("SLURM_JOB_ID"), ".", Text("SLURM_STEP_ID")); }},
});

absl::StatusOr<int> Number(const char* variable) {
  int number = 0;
  if (absl::SimpleAtoi(Text(variable), &number)) return number;
  return Invalid(variable, " is '", Text(variable), "'; it must be a whole number");
}

absl::StatusOr<RankInfo> SeatFrom(const Launcher& launcher) {
  RankInfo rank_info{.all_local = Text(launcher.local_size) == Text(launcher.size),
                     .rendezvous = Text("FUSECOMM_RENDEZVOUS"),
                     .job = launcher.job(),
                     .secret = Text("FUSECOMM_SECRET")};
  FUSECOMM_ASSIGN_OR_RETURN(rank_info.rank, Number(launcher.rank));
  FUSECOMM_ASSIGN_OR_RETURN(rank_info.size, Number(launcher.size));
  if (!absl::SimpleAtoi(Text(launcher.local_rank), &rank_info.local_rank))
    rank_info.local_rank = -1;
  if (rank_info.rendezvous.empty() && (!rank_info.all_local || rank_info.job.empty())) {
    FUSECOMM_ASSIGN_OR_RETURN(rank_info.rendezvous, BesideTorchStore());
  }
  FUSECOMM_RETURN_IF_ERROR(WithContext(absl::StrCat("from ", launcher.rank, " and ", launcher.size),
                                       Validate(rank_info)));
  return rank_info;
}

}  // namespace

// torchrun's own store listens on MASTER_PORT, so we take the port after it.
absl::StatusOr<std::string> BesideTorchStore() {
  if (Text("MASTER_ADDR").empty() || Text("MASTER_PORT").empty()) return "";
  FUSECOMM_ASSIGN_OR_RETURN(const int port, Number("MASTER_PORT"));
  return absl::StrCat(Text("MASTER_ADDR"), ":", port < 65535 ? port + 1 : port - 1);
}

absl::Status AwaitRank() {
  const std::string pipe = Text(kSpareVariable);
  if (pipe.empty()) return absl::OkStatus();
  std::ifstream lines(pipe);
  if (!lines) return ErrnoError(absl::StrCat("open ", pipe, ", on which a spare gets its rank"));
  for (std::string name, value; std::getline(lines, name, '=') && std::getline(lines, value);)
    setenv(name.c_str(), value.c_str(), 1);
  unsetenv(kSpareVariable);
  if (Text("FUSECOMM_RANK").empty()) return PeerLost("the job has ended without this spare");
  return absl::OkStatus();
}

absl::StatusOr<std::optional<RankInfo>> RankInfoFromEnvironment() {
  if (!Text(kSpareVariable).empty())
    return Invalid("this process is a spare, which can only join a running job");
  for (const Launcher& launcher : kLaunchers) {
    const bool has_rank = !Text(launcher.rank).empty();
    const bool has_size = !Text(launcher.size).empty();
    // srun --mpi=pmi2 sets two of Hydra's variables as well.
    const bool is_of_srun = launcher.job == HydraJob && Text(launcher.local_size).empty() &&
                            !Text("SLURM_STEP_NUM_TASKS").empty();
    if (has_rank && has_size && !is_of_srun) return SeatFrom(launcher);
    if (has_rank != has_size && &launcher == kLaunchers.data()) {
      return Invalid(has_rank ? launcher.size : launcher.rank, " is not set, though ",
                     has_rank ? launcher.rank : launcher.size, " is");
    }
  }
  return std::nullopt;
}

RankInfo RankInfoIfLaunched() {
  return RankInfoFromEnvironment().value_or(std::nullopt).value_or(RankInfo());
}

absl::Status Validate(const RankInfo& rank_info) {
  if (rank_info.size < 1 || rank_info.size > kMaxWorldSize) {
    return Invalid("the world size is ", rank_info.size, "; it must be from 1 to ", kMaxWorldSize);
  }
  if (rank_info.rank < 0 || rank_info.rank >= rank_info.size) {
    return Invalid("the rank is ", rank_info.rank, "; it must be from 0 to ", rank_info.size - 1);
  }
  return absl::OkStatus();
}

}  // namespace fusecomm
