// Other processes of this machine, as /proc shows them.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace fusecomm {

// How a process knows itself. In a container, that is by another number than the machine's.
struct ProcessId {
  uint32_t pid_namespace = 0;
  int32_t pid = 0;

  static ProcessId Own();
  auto operator<=>(const ProcessId&) const = default;
};

// On the wall clock, and up to a tick of the kernel late.
std::chrono::system_clock::time_point StartOfThisProcess();

struct ProcessInfo {
  int pid = 0;
  ProcessId own_id;
  int parent = 0;
  bool is_stopped = false;
};

// Processes, their files and devices come and go while they are listed, and that is no error.
std::vector<std::filesystem::path> FolderEntries(const std::filesystem::path& folder);

std::vector<ProcessInfo> ProcessesOfThisUser();

// Paths by which to open those of a process's files that have the name.
std::vector<std::string> OpenFilesNamed(int pid, std::string_view name);

}  // namespace fusecomm
