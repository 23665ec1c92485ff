#include "tools/launch/replacements.h"

#include <fcntl.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <limits>

#include "comm/bootstrap/launcher.h"
#include "tools/launch/job.h"

namespace fusecomm::tools {
namespace {

// A new spare's start would take the cores from the recovery.
constexpr std::chrono::seconds kTimeForRecovery(2);

bool ComesFromOutside(int signal) { return signal == SIGKILL || signal == SIGTERM; }

}  // namespace

Replacements::Replacements(const LaunchOptions& options, Starter starter)
    : starter_(std::move(starter)),
      first_rank_(options.host * options.ranks),
      left_(options.respawns.value_or(options.spares > 0 ? std::numeric_limits<int>::max() : 0)),
      has_limit_(options.respawns.has_value()),
      wanted_spares_(options.spares) {}

Replacements::~Replacements() {
  for (const Spare& spare : spares_) {
    for (const pid_t pid : ProcessTree(spare.pid)) kill(pid, SIGKILL);
  }
}

bool Replacements::IsWorthReplacing(const JobEnd& loss) {
  if (has_limit_ || ComesFromOutside(loss.signal)) return true;
  const auto [last, is_first] = own_failures_.emplace(loss.failed_rank, Now());
  return is_first || Now() - std::exchange(last->second, Now()) > std::chrono::minutes(10);
}

Variables Replacements::VariablesOf(int rank) const {
  Variables variables = starter_.place_of(rank);
  variables["FUSECOMM_RESPAWNS"] = absl::StrCat(left_);
  return variables;
}

absl::StatusOr<pid_t> Replacements::StartFirst(int rank) const {
  return starter_.start(rank, VariablesOf(rank), -1);
}

std::optional<pid_t> Replacements::Replace(const JobEnd& loss) {
  const auto say = [&](const char* consequence) {
    std::fprintf(stderr, "fusecomm: %s; %s\n", loss.Describe().c_str(), consequence);
  };
  if (left_ > 0 && IsWorthReplacing(loss)) {
    --left_;
    next_spare_at_ = Now() + kTimeForRecovery;
    Variables variables = VariablesOf(loss.failed_rank);
    variables["FUSECOMM_JOIN"] = starter_.join_addresses();
    if (!spares_.empty()) {
      const Spare spare = std::move(spares_.front());
      spares_.pop_front();
      for (const pid_t pid : ProcessTree(spare.pid)) starter_.bind(pid, loss.failed_rank);
      for (const auto& [name, value] : variables)
        dprintf(spare.writer.get(), "%s=%s\n", name.c_str(), value.c_str());
      say("a spare takes its place");
      return spare.pid;
    }
    if (const absl::StatusOr<pid_t> pid = starter_.start(loss.failed_rank, variables, -1);
        pid.ok()) {
      say("it is started again");
      return *pid;
    }
  }
  say("the others go on without it");
  return std::nullopt;
}

absl::Status Replacements::StartSpare() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return ErrnoError("make a pipe");
  Spare spare{.reader = Descriptor(ends[0]), .writer = Descriptor(ends[1])};
  // Bound like a rank, so that its libraries start as many threads.
  FUSECOMM_ASSIGN_OR_RETURN(spare.pid,
                            starter_.start(first_rank_,
                                           {{kSpareVariable, absl::StrCat("/dev/fd/", ends[0])},
                                            {"FUSECOMM_JOIN", starter_.join_addresses()}},
                                           ends[0]));
  spares_.push_back(std::move(spare));
  return absl::OkStatus();
}

void Replacements::KeepSpares() {
  while (Now() >= next_spare_at_ && spares_.size() < std::min<size_t>(wanted_spares_, left_)) {
    if (const absl::Status status = StartSpare(); !status.ok()) {
      std::fprintf(stderr, "fusecomm: no spare for now: %s\n",
                   std::string(status.message()).c_str());
      next_spare_at_ = Now() + std::chrono::minutes(1);
    }
  }
}

void Replacements::NoteEnd(pid_t pid, int signal) {
  if (spares_.remove_if([pid](const Spare& spare) { return spare.pid == pid; }) == 0) return;
  next_spare_at_ = Now() + kTimeForRecovery;
  if (ComesFromOutside(signal)) return;
  --wanted_spares_;
  std::fprintf(stderr,
               "fusecomm: a spare has ended before it was needed, and is not started again\n");
}

}  // namespace fusecomm::tools
