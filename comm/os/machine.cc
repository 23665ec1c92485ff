#include "comm/os/machine.h"

#include <pthread.h>
#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>
#include <random>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace fusecomm {
namespace {

std::string FirstLine(const std::filesystem::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

// The number after `key` in a file of "key number" lines.
std::optional<size_t> NumberAfter(const std::filesystem::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (size_t number = 0; word == key && file >> number) return number;
  }
  return std::nullopt;
}

// This process's version 2 control group and those above it: any of them may set a limit.
std::vector<std::filesystem::path> ControlGroups() {
  std::vector<std::filesystem::path> groups = {"/sys/fs/cgroup"};
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const auto& name : std::filesystem::path(line.substr(4))) {
      groups.push_back(groups.back() / name);
    }
  }
  return groups;
}

std::atomic<uint32_t> fork_generation;
const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { ++fork_generation; });

}  // namespace

std::string KernelIdentity() { return FirstLine("/proc/sys/kernel/random/boot_id"); }

std::string SharingIdentity() {
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  // Clones of one virtual machine can share a boot id, and differ only in name.
  return absl::StrCat(KernelIdentity(), "/", FirstLine("/proc/sys/kernel/hostname"), "/",
                      network.st_ino, "/", geteuid());
}

std::vector<int> AllowedCores() {
  std::vector<int> cores;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) cores.push_back(core);
  }
  return cores;
}

std::optional<double> CoreQuota() {
  std::optional<double> least;
  for (const std::filesystem::path& group : ControlGroups()) {
    const std::pair<std::string, std::string> words =
        absl::StrSplit(FirstLine(group / "cpu.max"), ' ');
    double quota = 0;
    double period = 0;
    if (absl::SimpleAtod(words.first, &quota) && absl::SimpleAtod(words.second, &period)) {
      least = std::min(least.value_or(quota / period), quota / period);
    }
  }
  return least;
}

size_t AvailableMemoryBytes() {
  const std::optional<size_t> kibibytes = NumberAfter("/proc/meminfo", "MemAvailable:");
  size_t available = kibibytes ? *kibibytes * 1024 : std::numeric_limits<size_t>::max();
  for (const std::filesystem::path& group : ControlGroups()) {
    size_t limit = 0;
    size_t used = 0;
    if (absl::SimpleAtoi(FirstLine(group / "memory.max"), &limit) &&
        absl::SimpleAtoi(FirstLine(group / "memory.current"), &used)) {
      limit += NumberAfter(group / "memory.stat", "inactive_file").value_or(0) +
               NumberAfter(group / "memory.stat", "active_file").value_or(0);
      available = std::min(available, limit - std::min(limit, used));
    }
  }
  return available;
}

size_t LastLevelCacheBytes() {
  // The C library reports the whole socket's cache, of which a core may reach only a slice.
  std::string size = FirstLine("/sys/devices/system/cpu/cpu0/cache/index3/size");
  size_t kibibytes = 0;
  if (!size.empty()) size.pop_back();
  return absl::SimpleAtoi(size, &kibibytes) ? kibibytes * 1024 : size_t{32} << 20;
}

std::optional<std::string> EnvironmentVariable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

uint64_t RandomIdentity() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

uint32_t ForkGeneration() { return fork_generation.load(std::memory_order_relaxed); }

}  // namespace fusecomm
