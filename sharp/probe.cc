#include "sharp/probe.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "sharp/variables.h"

namespace fusecomm::sharp {
namespace {

// NCCL fails a call for which NCCL_ALGO leaves it no algorithm, so a function that the group does
// not need is probed only if every rank may fall back on the ring.
absl::StatusOr<std::vector<Probe>> AgreeOnProbes(Use use, Group& group) {
  std::string own;
  for (const Function function : kFunctions)
    own += AllowsRing(function) || (Needs(use, function) && AllowsSwitch(function)) ? 'y' : 'n';
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<std::string> all, group.AllGather(own));
  std::vector<Probe> probes;
  for (size_t i = 0; i < kFunctions.size(); ++i) {
    if (std::ranges::all_of(all, [i](const std::string& each) { return each[i] == 'y'; }))
      std::ranges::copy(ProbesOf(kFunctions[i], group.info().ranks), std::back_inserter(probes));
  }
  return probes;
}

// "No" from one rank outweighs "unknown" from another.
State Weaker(State a, State b) { return a == State::kInactive || b == State::kActive ? a : b; }

// The most telling reason of any rank, with that rank's number unless all have it.
Findings Combine(std::span<const Findings> all) {
  const auto telling = std::ranges::max_element(all, {}, &Findings::cause);
  Findings common = *telling;
  for (const Findings& each : all) {
    for (size_t i = 0; i < kFunctions.size(); ++i) {
      common.states[i] = Weaker(common.states[i], each.states[i]);
      common.sizes[i] &= each.sizes[i];
    }
  }
  if (!common.reason.empty() &&
      std::ranges::count(all, common.reason, &Findings::reason) != std::ssize(all))
    common.reason = absl::StrCat("rank ", telling - all.begin(), ": ", common.reason);
  return common;
}

Verdict VerdictOf(const Findings& findings, Use use) {
  const auto [all_reduce, reduce_scatter, all_gather] = findings.states;
  const State needed = use == Use::kShards ? Weaker(reduce_scatter, all_gather) : all_reduce;
  const uint64_t sizes = findings.SizesFor(use);
  Verdict verdict{needed == State::kActive && sizes == 0 ? State::kInactive : needed,
                  findings.reason, reduce_scatter, all_gather};
  verdict.smallest_bytes = verdict.largest_bytes = std::bit_floor(sizes);
  while ((sizes & verdict.smallest_bytes / 2) != 0) verdict.smallest_bytes /= 2;
  return verdict;
}

absl::StatusOr<Verdict> Try(Use use, Group& group) {
  if (const absl::Status started = group.Start(); !started.ok()) {
    if (group.has_failed()) return started;
    return Verdict{.reason = std::string(started.message())};
  }
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<Probe> probes, AgreeOnProbes(use, group));
  const absl::Status ran = group.Run(probes);
  group.evidence().EndProbes();
  FUSECOMM_ASSIGN_OR_RETURN(
      const std::vector<std::string> encoded,
      group.AllGather(Findings::Of(probes, group.evidence().counts(), group.info(), use).Encode()));
  std::vector<Findings> all;
  std::ranges::transform(encoded, std::back_inserter(all), Findings::Decode);
  const Findings common = Combine(all);
  if (!ran.ok()) {
    group.Discard();
    return Verdict{.reason = absl::StrCat(
                       common.cause >= Findings::Cause::kRefusal ? common.reason + "; " : "",
                       "the probe has failed: ", ran.message())};
  }
  const Verdict verdict = VerdictOf(common, use);
  const auto has_it = [use](const Findings& each) { return each.SizesFor(use) != 0; };
  if (verdict.state == State::kActive || std::ranges::none_of(all, has_it)) return verdict;
  group.Discard();
  return Verdict{.reason = verdict.reason + "; so all ranks do without"};
}

}  // namespace

absl::StatusOr<Verdict> Request(Mode mode, Use use, bool reproducible, Group& group) {
  if (mode == Mode::kOff) return Verdict{.reason = "it was not requested"};
  absl::StatusOr<Verdict> verdict =
      reproducible ? Verdict{.reason = std::string(kNotReproducible)} : Try(use, group);
  if (!verdict.ok() || verdict->state == State::kActive || mode == Mode::kAuto) return verdict;
  return Unsupported("SHARP is required, but not active: ", verdict->reason);
}

}  // namespace fusecomm::sharp
