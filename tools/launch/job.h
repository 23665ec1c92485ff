// Supervises the processes of one host's ranks.
#pragma once

#include <csignal>
#include <map>
#include <vector>

#include "comm/membership/witness.h"
#include "tools/launch/replacements.h"

namespace fusecomm::tools {

// `root` and all that it has started.
std::vector<pid_t> ProcessTree(pid_t root);

class Job {
 public:
  // `signals` is a signalfd for SIGCHLD and the interrupts.
  Job(Descriptor signals, Witness& witness);

  void Add(pid_t pid, int rank) { running_[pid] = rank; }
  // From now on, a rank may fail while others go on, here or on other hosts.
  void Tolerate(bool has_other_hosts, Replacements& replacements) {
    has_other_hosts_ = has_other_hosts;
    replacements_ = &replacements;
  }

  JobEnd Supervise();
  void End();

 private:
  void SignalAll(int signal) const;
  void WaitForRanks(Duration patience);
  // Returns whether that was an interrupt.
  bool HandleNextEvent(Time until);
  bool Reap(pid_t wanted);

  Descriptor signals_;
  Witness& witness_;
  std::vector<pid_t> earlier_;  // Children from before the job, as a shell's exec leaves them.
  std::map<pid_t, int> running_;
  JobEnd end_;
  bool has_other_hosts_ = false;
  Replacements* replacements_ = nullptr;
  std::optional<JobEnd> first_loss_;
  bool any_finished_ = false;
};

}  // namespace fusecomm::tools
