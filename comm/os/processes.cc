#include "comm/os/processes.h"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace fusecomm {
namespace {

// Processes and their files come and go while they are listed, and that is no error.
std::vector<std::filesystem::path> Entries(const std::string& folder) {
  std::vector<std::filesystem::path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator next(folder, error), end; next != end;
       next.increment(error))
    entries.push_back(next->path());
  return entries;
}

}  // namespace

std::vector<ProcessInfo> ProcessesOfThisUser() {
  std::vector<ProcessInfo> processes;
  for (const std::filesystem::path& folder : Entries("/proc")) {
    ProcessInfo process;
    struct stat owner{};
    if (!absl::SimpleAtoi(folder.filename().string(), &process.pid) ||
        stat(folder.c_str(), &owner) != 0 || owner.st_uid != geteuid())
      continue;
    process.own_pid = process.pid;
    std::ifstream status(folder / "status");
    for (std::string line; std::getline(status, line);) {
      const std::string last = line.substr(line.rfind('\t') + 1);
      if (line.starts_with("State:"))
        process.is_stopped = last.starts_with('T') || last.starts_with('t');
      if (line.starts_with("PPid:")) std::ignore = absl::SimpleAtoi(last, &process.parent);
      if (line.starts_with("NSpid:")) std::ignore = absl::SimpleAtoi(last, &process.own_pid);
    }
    processes.push_back(process);
  }
  return processes;
}

std::vector<std::string> OpenFilesNamed(int pid, std::string_view name) {
  std::vector<std::string> paths;
  for (const std::filesystem::path& link : Entries(absl::StrCat("/proc/", pid, "/fd"))) {
    if (std::error_code ignored; std::filesystem::read_symlink(link, ignored) == name)
      paths.push_back(link);
  }
  return paths;
}

}  // namespace fusecomm
