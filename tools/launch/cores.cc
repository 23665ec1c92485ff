#include "tools/launch/cores.h"

#include <sched.h>

#include <algorithm>
#include <fstream>

#include "comm/os/machine.h"
#include "comm/os/processes.h"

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

}  // namespace

CoreShares::CoreShares(int ranks) : ranks_(ranks), cores_(CoresByPosition()) {}

void CoreShares::Bind(pid_t process, int local_rank) const {
  if (ranks_ > cores_.size()) return;
  cpu_set_t share;
  CPU_ZERO(&share);
  for (size_t i = local_rank * cores_.size() / ranks_;
       i < (local_rank + 1) * cores_.size() / ranks_; ++i)
    CPU_SET(cores_[i], &share);
  sched_setaffinity(process, sizeof(share), &share);
  for (const std::filesystem::path& thread :
       FolderEntries(absl::StrCat("/proc/", process, "/task")))
    sched_setaffinity(std::stoi(thread.filename()), sizeof(share), &share);
}

}  // namespace fusecomm::tools
