// Other processes of this machine, as /proc shows them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fusecomm {

struct ProcessInfo {
  int pid = 0;
  int own_pid = 0;  // In a container, the process knows itself by another.
  int parent = 0;
  bool is_stopped = false;
};

std::vector<ProcessInfo> ProcessesOfThisUser();

// Paths by which to open those of a process's files that have the name.
std::vector<std::string> OpenFilesNamed(int pid, std::string_view name);

}  // namespace fusecomm
