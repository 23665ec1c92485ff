#include "tools/launch/cores.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <numeric>
#include <span>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "comm/os/machine.h"
#include "comm/os/processes.h"

namespace fusecomm::tools {
namespace {

using Cpus = std::vector<int>;
using Node = std::vector<Cpus>;  // Its cores, each with its hardware threads.

// Empty on a kernel without NUMA.
std::map<int, int> NodesByCpu() {
  std::map<int, int> nodes;
  for (const std::filesystem::path& folder : FolderEntries("/sys/devices/system/node")) {
    int node = 0;
    if (!absl::SimpleAtoi(absl::StripPrefix(folder.filename().string(), "node"), &node)) continue;
    std::ifstream list(folder / "cpulist");  // Such as 0-3,8,10-11.
    for (int first = 0; list >> first; list.ignore()) {
      int last = first;
      if (list.peek() == '-') list.ignore() >> last;
      for (int cpu = first; cpu <= last; ++cpu) nodes[cpu] = node;
    }
  }
  return nodes;
}

std::vector<Node> AllowedNodes() {
  std::map<int, int> node_of = NodesByCpu();
  std::map<int, std::map<int, Cpus>> by_node_and_first_sibling;
  for (const int cpu : AllowedCores()) {
    int first = cpu;
    std::ifstream(
        absl::StrCat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list")) >>
        first;
    by_node_and_first_sibling[node_of[cpu]][first].push_back(cpu);
  }
  std::vector<Node> nodes;
  for (const auto& [number, cores] : by_node_and_first_sibling) {
    nodes.emplace_back();
    for (const auto& [first, cpus] : cores) nodes.back().push_back(cpus);
  }
  return nodes;
}

Cpus Joined(std::span<const Cpus> parts) {
  Cpus all;
  for (const Cpus& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

// Appends the shares of `ranks` that each get a run of whole `parts`.
void ShareWhole(std::span<const Cpus> parts, size_t ranks, std::vector<Cpus>& shares) {
  for (size_t rank = 0; rank < ranks; ++rank) {
    const size_t first = rank * parts.size() / ranks;
    shares.push_back(Joined(parts.subspan(first, (rank + 1) * parts.size() / ranks - first)));
  }
}

// How many ranks each place gets. The slowest rank sets the pace, so each goes where the ranks then
// have the most room, and among equals to the place with the fewest.
std::vector<size_t> Apportion(std::span<const size_t> room, size_t ranks) {
  std::vector<size_t> counts(room.size());
  for (size_t rank = 0; rank < ranks; ++rank) {
    size_t best = 0;
    for (size_t place = 1; place < room.size(); ++place) {
      if (std::pair(room[place] * (counts[best] + 1), counts[best]) >
          std::pair(room[best] * (counts[place] + 1), counts[place]))
        best = place;
    }
    ++counts[best];
  }
  return counts;
}

void ShareNode(const Node& cores, size_t ranks, std::vector<Cpus>& shares) {
  if (ranks <= cores.size()) return ShareWhole(cores, ranks, shares);
  std::vector<size_t> threads(cores.size());
  std::ranges::transform(cores, threads.begin(), &Cpus::size);
  const std::vector<size_t> counts = Apportion(threads, ranks);
  for (size_t core = 0; core < cores.size(); ++core) {
    std::vector<Cpus> singles;
    for (const int cpu : cores[core]) singles.push_back({cpu});
    ShareWhole(singles, counts[core], shares);
  }
}

std::vector<Cpus> Share(std::span<const Node> nodes, size_t ranks) {
  std::vector<Cpus> cpus;
  std::vector<size_t> cores;
  std::vector<size_t> threads;
  for (const Node& node : nodes) {
    cores.push_back(node.size());
    threads.push_back(cpus.emplace_back(Joined(node)).size());
  }
  std::vector<Cpus> shares;
  if (ranks < nodes.size()) {
    ShareWhole(cpus, ranks, shares);
  } else if (ranks <= std::reduce(threads.begin(), threads.end())) {
    const bool cores_suffice = ranks <= std::reduce(cores.begin(), cores.end());
    const std::vector<size_t> counts = Apportion(cores_suffice ? cores : threads, ranks);
    for (size_t node = 0; node < nodes.size(); ++node) ShareNode(nodes[node], counts[node], shares);
  }
  return shares;
}

}  // namespace

CoreShares::CoreShares(int ranks) : shares_(Share(AllowedNodes(), ranks)) {}

void CoreShares::Bind(pid_t process, int local_rank) const {
  if (shares_.empty()) return;
  cpu_set_t share;
  CPU_ZERO(&share);
  for (const int cpu : shares_[local_rank]) CPU_SET(cpu, &share);
  sched_setaffinity(process, sizeof(share), &share);
  for (const std::filesystem::path& thread :
       FolderEntries(absl::StrCat("/proc/", process, "/task")))
    sched_setaffinity(std::stoi(thread.filename()), sizeof(share), &share);
}

}  // namespace fusecomm::tools
