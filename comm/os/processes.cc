#include "comm/os/processes.h"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace fusecomm {
namespace {

uint32_t PidNamespaceOf(const std::filesystem::path& folder) {
  struct stat link{};
  stat((folder / "ns/pid").c_str(), &link);
  return static_cast<uint32_t>(link.st_ino);
}

}  // namespace

std::vector<std::filesystem::path> FolderEntries(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator next(folder, error), end; next != end;
       next.increment(error))
    entries.push_back(next->path());
  return entries;
}

ProcessId ProcessId::Own() { return {PidNamespaceOf("/proc/self"), getpid()}; }

std::chrono::system_clock::time_point StartOfThisProcess() {
  constexpr int kFieldsBetweenNameAndStart = 19;
  std::string stat;
  std::getline(std::ifstream("/proc/self/stat"), stat, '\0');
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string skipped;
  for (int i = 0; i < kFieldsBetweenNameAndStart; ++i) fields >> skipped;
  int64_t ticks = 0;
  fields >> ticks;
  timespec uptime{};
  clock_gettime(CLOCK_BOOTTIME, &uptime);
  return std::chrono::system_clock::now() - std::chrono::seconds(uptime.tv_sec) -
         std::chrono::nanoseconds(uptime.tv_nsec) +
         std::chrono::milliseconds((ticks + 1) * 1000 / sysconf(_SC_CLK_TCK));
}

std::vector<ProcessInfo> ProcessesOfThisUser() {
  std::vector<ProcessInfo> processes;
  for (const std::filesystem::path& folder : FolderEntries("/proc")) {
    ProcessInfo process;
    struct stat owner{};
    if (!absl::SimpleAtoi(folder.filename().string(), &process.pid) ||
        stat(folder.c_str(), &owner) != 0 || owner.st_uid != geteuid())
      continue;
    process.own_id = {PidNamespaceOf(folder), process.pid};
    std::ifstream status(folder / "status");
    for (std::string line; std::getline(status, line);) {
      const std::string last = line.substr(line.rfind('\t') + 1);
      if (line.starts_with("State:"))
        process.is_stopped = last.starts_with('T') || last.starts_with('t');
      if (line.starts_with("PPid:")) std::ignore = absl::SimpleAtoi(last, &process.parent);
      if (line.starts_with("NSpid:")) std::ignore = absl::SimpleAtoi(last, &process.own_id.pid);
    }
    processes.push_back(process);
  }
  return processes;
}

std::vector<std::string> OpenFilesNamed(int pid, std::string_view name) {
  std::vector<std::string> paths;
  for (const std::filesystem::path& link : FolderEntries(absl::StrCat("/proc/", pid, "/fd"))) {
    if (std::error_code ignored; std::filesystem::read_symlink(link, ignored) == name)
      paths.push_back(link);
  }
  return paths;
}

}  // namespace fusecomm
