#include "comm/transport/ucx/rdma_devices.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "absl/strings/str_join.h"
#include "comm/core/text.h"
#include "comm/os/processes.h"

namespace fusecomm::ucx {
namespace {

constexpr const char* kDevices = "/sys/class/infiniband";

bool HasActivePort(const std::filesystem::path& device) {
  return std::ranges::any_of(FolderEntries(device / "ports"),
                             [](const std::filesystem::path& port) {
                               std::string state;
                               std::getline(std::ifstream(port / "state"), state);
                               return state.ends_with("ACTIVE");
                             });
}

// Memory in use for RDMA is locked. A capability lifts the limit, so the kernel is asked.
absl::Status CheckLockableMemory() {
  constexpr size_t kNeededBytes = size_t{1} << 30;
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur >= kNeededBytes)
    return absl::OkStatus();
  const size_t bytes = limit.rlim_cur + 1;
  void* const trial = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const bool may_lock = trial != MAP_FAILED && mlock2(trial, bytes, MLOCK_ONFAULT) == 0;
  if (trial != MAP_FAILED) munmap(trial, bytes);
  if (may_lock) return absl::OkStatus();
  return Unsupported("only ", FormatBytes(limit.rlim_cur),
                     " of memory may be locked; set ulimit -l ",
                     "unlimited, or start the container with --ulimit memlock=-1");
}

}  // namespace

std::vector<std::string> RdmaDevices() {
  std::vector<std::string> names;
  for (const std::filesystem::path& device : FolderEntries(kDevices))
    names.push_back(device.filename());
  std::ranges::sort(names);
  return names;
}

absl::Status CheckRdmaDevices() {
  if (RdmaDevices().empty()) return Unsupported("there is no RDMA device");
  if (std::ranges::none_of(FolderEntries(kDevices), HasActivePort))
    return Unsupported("no port of ", absl::StrJoin(RdmaDevices(), ", "), " is active");
  if (std::ranges::none_of(FolderEntries("/dev/infiniband"), [](const std::filesystem::path& file) {
        return file.filename().string().starts_with("uverbs") &&
               access(file.c_str(), R_OK | W_OK) == 0;
      })) {
    return Unsupported(
        "no /dev/infiniband/uverbs* can be opened; load the module ib_uverbs, or give the "
        "container "
        "--device /dev/infiniband");
  }
  return CheckLockableMemory();
}

}  // namespace fusecomm::ucx
