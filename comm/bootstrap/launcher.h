// Finds this rank's place in the job from the variables that its launcher set.
#pragma once

#include <optional>
#include <string>

#include "comm/os/status.h"

namespace fusecomm {

struct RankInfo {
  int rank = 0;
  int size = 1;
  int local_rank = -1;     // Negative if the launcher does not say.
  bool all_local = false;  // The launcher says that every rank is on this host.
  std::string rendezvous;  // host:port. May be empty if all ranks are local.
  std::string job;         // Tells this job from others on the same machine.
  std::string secret;      // What a rank must prove that it knows. May be empty.
  std::string store_host;  // Where a host framework's store is likely to be, or nothing.
};

// Tries FUSECOMM_*, torchrun, Open MPI, MPICH and Slurm, in that order. Slurm is last because the
// others run inside it. Without any of them, nothing.
absl::StatusOr<std::optional<RankInfo>> RankInfoFromEnvironment();
// For callers that need no launcher, and so no valid one: the defaults in its place.
RankInfo RankInfoIfLaunched();

// host:port beside that of PyTorch's store, or nothing.
absl::StatusOr<std::string> BesideTorchStore();

// In a spare, it names a pipe. Its launcher writes lines of NAME=value there when a rank is lost.
inline constexpr const char* kSpareVariable = "FUSECOMM_SPARE";
// Waits for those variables, and sets them. Any other process returns at once.
absl::Status AwaitRank();

absl::Status Validate(const RankInfo& rank_info);

}  // namespace fusecomm
