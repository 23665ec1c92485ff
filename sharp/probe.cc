#include "sharp/probe.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace fusecomm::sharp {
namespace {

// A default bucket.
constexpr size_t kProbeBytes = size_t{32} << 20;

absl::StatusOr<Verdict> Probe(Mode mode, Group& group) {
  if (const absl::Status started = group.StartNccl(/*ask_for_sharp=*/true); !started.ok()) {
    if (group.has_failed()) return started;
    // The first use of the GPU tries again, without SHARP.
    return Verdict{State::kInactive, std::string(started.message())};
  }
  if (absl::Status ran = group.AllReduceOnGpus(kProbeBytes); !ran.ok()) return ran;
  const Verdict own = group.evidence().EndProbe(group.info());
  const auto all = group.AllGather(static_cast<char>(own.state) + own.reason);
  if (!all.ok()) return all.status();

  const auto is_active = [](const std::string& verdict) {
    return verdict[0] == static_cast<char>(State::kActive);
  };
  const auto lacking = std::ranges::find_if_not(*all, is_active);
  if (lacking == all->end()) return own;
  Verdict verdict{static_cast<State>(lacking->front()), lacking->substr(1)};
  if (std::ranges::none_of(*all, is_active)) return verdict;
  verdict.reason = absl::StrCat("rank ", lacking - all->begin(), ": ", verdict.reason);
  if (mode == Mode::kRequire) return verdict;
  if (absl::Status started = group.StartNccl(/*ask_for_sharp=*/false); !started.ok())
    return started;
  return Verdict{State::kInactive, verdict.reason + "; so all ranks do without"};
}

}  // namespace

absl::StatusOr<Verdict> Request(Mode mode, Group& group) {
  if (mode == Mode::kOff) return Verdict{.reason = "it was not requested"};
  absl::StatusOr<Verdict> verdict = Probe(mode, group);
  if (!verdict.ok() || verdict->state == State::kActive || mode == Mode::kAuto) return verdict;
  return absl::UnimplementedError("SHARP is required, but not active: " + verdict->reason);
}

}  // namespace fusecomm::sharp
