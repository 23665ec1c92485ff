#include "comm/os/machine.h"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>
#include <random>
#include <string_view>

#include "absl/strings/match.h"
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

// This process's control group and those above it: any of them may set a limit. Version 1 has a
// tree for each controller, and version 2 one for all, which is asked for by "".
std::vector<std::filesystem::path> ControlGroups(std::string_view controller) {
  std::vector groups = {std::filesystem::path("/sys/fs/cgroup") / controller};
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const std::array<std::string, 3> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (!absl::StrContains("," + fields[1] + ",", absl::StrCat(",", controller, ","))) continue;
    for (const auto& name : std::filesystem::path(fields[2]).relative_path()) {
      groups.push_back(groups.back() / name);
    }
  }
  return groups;
}

struct MemoryFiles {
  const char* controller;
  const char* limit;
  const char* used;
  std::array<const char*, 2> reclaimable;
};
constexpr auto kMemoryFiles = std::to_array<MemoryFiles>({
    {"", "memory.max", "memory.current", {"inactive_file", "active_file"}},
    {"memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_inactive_file", "total_active_file"}},
});

std::atomic<uint32_t> fork_generation;
const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { ++fork_generation; });

}  // namespace

std::string KernelIdentity() { return FirstLine("/proc/sys/kernel/random/boot_id"); }

std::string NetworkIdentity() {
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  // Clones of one virtual machine can share a boot id, and differ only in name.
  return absl::StrCat(KernelIdentity(), "/", FirstLine("/proc/sys/kernel/hostname"), "/",
                      network.st_ino);
}

std::string SharingIdentity() { return absl::StrCat(NetworkIdentity(), "/", geteuid()); }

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
  const auto consider = [&least](std::string_view quota_text, std::string_view period_text) {
    double quota = 0;
    double period = 0;
    if (absl::SimpleAtod(quota_text, &quota) && absl::SimpleAtod(period_text, &period) &&
        quota > 0) {
      least = std::min(least.value_or(quota / period), quota / period);
    }
  };
  for (const std::filesystem::path& group : ControlGroups("")) {
    const std::pair<std::string, std::string> words =
        absl::StrSplit(FirstLine(group / "cpu.max"), ' ');
    consider(words.first, words.second);
  }
  for (const std::filesystem::path& group : ControlGroups("cpu")) {
    consider(FirstLine(group / "cpu.cfs_quota_us"), FirstLine(group / "cpu.cfs_period_us"));
  }
  return least;
}

size_t AvailableMemoryBytes() {
  const std::optional<size_t> kibibytes = NumberAfter("/proc/meminfo", "MemAvailable:");
  size_t available = kibibytes ? *kibibytes * 1024 : std::numeric_limits<size_t>::max();
  for (const MemoryFiles& files : kMemoryFiles) {
    for (const std::filesystem::path& group : ControlGroups(files.controller)) {
      size_t limit = 0;
      size_t used = 0;
      if (!absl::SimpleAtoi(FirstLine(group / files.limit), &limit) ||
          !absl::SimpleAtoi(FirstLine(group / files.used), &used)) {
        continue;
      }
      for (const char* key : files.reclaimable)
        limit += NumberAfter(group / "memory.stat", key).value_or(0);
      available = std::min(available, limit - std::min(limit, used));
    }
  }
  return available;
}

absl::Status CheckSpareAddressSpace(size_t bytes) {
  void* const trial = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (trial == MAP_FAILED)
    return ErrnoError(absl::StrCat("map ", bytes >> 20, " MiB more"), ENOMEM);
  munmap(trial, bytes);
  return absl::OkStatus();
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
