#include "sharp/probe.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace fusecomm::sharp {
namespace {

// A default bucket.
constexpr size_t kProbeBytes = size_t{32} << 20;

// This rank's, as text: three states, and the reason.
absl::StatusOr<std::string> OwnVerdict(Use use, Group& group) {
  std::array<State, 3> states{};
  for (const Function function :
       {Function::kAllReduce, Function::kReduceScatter, Function::kAllGather}) {
    if (absl::Status ran = group.RunOnGpus(function, kProbeBytes); !ran.ok()) return ran;
    const State state = group.evidence().EndProbe();
    // NCCL chooses no algorithm for a single rank.
    states[static_cast<size_t>(function)] = group.info().ranks == 1 ? State::kInactive : state;
  }
  auto& [verdict, reduce_scatter, all_gather] = states;
  const bool does_shards = reduce_scatter == State::kActive && all_gather == State::kActive;
  std::string reason;
  if (use == Use::kShards && does_shards) {
    verdict = State::kActive;
  } else if (verdict != State::kActive) {
    reason = group.evidence().Explain(verdict, group.info());
  } else if (use == Use::kShards) {
    verdict = State::kInactive;
    reason = absl::StrCat("the switch does all-reduces, but NCCL ran the ",
                          reduce_scatter == State::kActive ? "all-gather" : "reduce-scatter",
                          " that sharding needs without it; that takes support in the plugin, and "
                          "a NIC for each rank");
  }
  return std::string(reinterpret_cast<const char*>(states.data()), states.size()) + reason;
}

absl::StatusOr<Verdict> Probe(Mode mode, Use use, Group& group) {
  if (const absl::Status started = group.StartNccl(/*ask_for_sharp=*/true); !started.ok()) {
    if (group.has_failed()) return started;
    // The first use of the GPU tries again, without SHARP.
    return Verdict{State::kInactive, std::string(started.message())};
  }
  const absl::StatusOr<std::string> own = OwnVerdict(use, group);
  if (!own.ok()) return own.status();
  const auto all = group.AllGather(*own);
  if (!all.ok()) return all.status();

  const auto first_lacking = [&](size_t field) {
    return std::ranges::find_if(*all, [field](const std::string& text) {
      return static_cast<State>(text[field]) != State::kActive;
    });
  };
  const auto state_of = [&](size_t field) {
    return first_lacking(field) == all->end() ? State::kActive
                                              : static_cast<State>((*first_lacking(field))[field]);
  };
  Verdict verdict{state_of(0), "", state_of(1), state_of(2)};
  if (verdict.state == State::kActive) return verdict;
  const auto lacking = first_lacking(0);
  verdict.reason = lacking->substr(3);
  const auto is_active = [](const std::string& text) {
    return static_cast<State>(text[0]) == State::kActive;
  };
  if (std::ranges::none_of(*all, is_active)) return verdict;
  verdict.reason = absl::StrCat("rank ", lacking - all->begin(), ": ", verdict.reason);
  if (mode == Mode::kRequire) return verdict;
  if (absl::Status started = group.StartNccl(/*ask_for_sharp=*/false); !started.ok())
    return started;
  return Verdict{State::kInactive, verdict.reason + "; so all ranks do without"};
}

}  // namespace

absl::StatusOr<Verdict> Request(Mode mode, Use use, Group& group) {
  if (mode == Mode::kOff) return Verdict{.reason = "it was not requested"};
  absl::StatusOr<Verdict> verdict = Probe(mode, use, group);
  if (!verdict.ok() || verdict->state == State::kActive || mode == Mode::kAuto) return verdict;
  return absl::UnimplementedError("SHARP is required, but not active: " + verdict->reason);
}

}  // namespace fusecomm::sharp
