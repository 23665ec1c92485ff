// Starts the processes that take the place of lost ranks, and keeps spares ready for that.
#pragma once

#include <list>
#include <map>

#include "comm/os/descriptor.h"
#include "tools/launch/launch.h"

namespace fusecomm::tools {

using Variables = std::map<std::string, std::string>;

// What it needs of the launcher.
struct Starter {
  // The process is bound like `rank`, and keeps the descriptor `inherited` unless that is negative.
  std::function<absl::StatusOr<pid_t>(int rank, const Variables&, int inherited)> start;
  std::function<void(pid_t, int rank)> bind;
  std::function<Variables(int rank)> place_of;
  std::function<std::string()> join_addresses;
};

class Replacements {
 public:
  Replacements(const LaunchOptions& options, Starter starter);
  Replacements(const Replacements&) = delete;
  ~Replacements();

  absl::StatusOr<pid_t> StartFirst(int rank) const;
  // Without a limit of the user's, every rank is replaced but one that fails by itself twice in a
  // short time, as it might for ever.
  std::optional<pid_t> Replace(const JobEnd& loss);

  // Call it at least once a second.
  void KeepSpares();
  // Of a child that was no rank.
  void NoteEnd(pid_t pid, int signal);

 private:
  struct Spare {
    pid_t pid;
    Descriptor reader;  // With it open, a write never raises SIGPIPE.
    Descriptor writer;
  };

  bool IsWorthReplacing(const JobEnd& loss);
  Variables VariablesOf(int rank) const;
  absl::Status StartSpare();

  const Starter starter_;
  const int first_rank_;
  int left_;
  const bool has_limit_;
  std::map<int, Time> own_failures_;  // The last of each rank.
  size_t wanted_spares_;
  std::list<Spare> spares_;  // The oldest first.
  Time next_spare_at_;
};

}  // namespace fusecomm::tools
