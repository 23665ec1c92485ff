#include "pipeline/program.h"

#include <algorithm>
#include <map>

// All ranks' steps are laid on one clock, each on the earliest tick after its input's. The send and
// the recv of a transfer are posted right after the tick that produces it, together with the rank's
// other ops of that tick. So all ranks post in one global order, opposing transfers meet, and
// nothing needs a buffer. Overlap moves recvs earlier and waits later. A batch completes as a
// whole, so with overlap each direction has its own, in its half of the tick.

namespace fusecomm::pipeline {
namespace {

class Ticks {
 public:
  // With `pairs`, the forward and the backward step of the steady phase share a tick, so that
  // ranks stay in phase however the two differ in length.
  Ticks(const Program& program, bool pairs)
      : schedule_(program.schedule),
        ranks_(program.ranks),
        pairs_(pairs),
        ticks_(schedule_.index_count()),
        placed_(ranks_.size()) {
    for (bool moved = true; moved;) {
      moved = false;
      for (size_t rank = 0; rank < ranks_.size(); ++rank) {
        while (PlaceNext(static_cast<int>(rank))) moved = true;
      }
    }
  }

  int Of(const Step& step) const { return ticks_[schedule_.IndexOf(step)]; }

  std::optional<Step> FirstStuck() const {
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (placed_[rank] < ranks_[rank].steps.size()) return ranks_[rank].steps[placed_[rank]];
    }
    return std::nullopt;
  }

 private:
  bool PlaceNext(int rank) {
    const std::vector<Step>& steps = ranks_[rank].steps;
    const size_t first = placed_[rank];
    if (first == steps.size()) return false;
    const bool paired =
        pairs_ && steps[first].forward() && first >= static_cast<size_t>(schedule_.WarmUpOf(rank));
    const size_t end = first + (paired ? 2 : 1);
    int latest = first == 0 ? 0 : Of(steps[first - 1]);
    for (size_t i = first; i < end; ++i) {
      const Step own_forward = steps[i].In(Phase::kForward);
      if (!steps[i].forward() && Of(own_forward) == 0 && own_forward != steps[first]) return false;
      const std::optional<Step> source = schedule_.SourceOf(steps[i]);
      if (!source) continue;
      if (Of(*source) == 0) return false;
      latest = std::max(latest, Of(*source));
    }
    for (; placed_[rank] < end; ++placed_[rank])
      ticks_[schedule_.IndexOf(steps[placed_[rank]])] = latest + 1;
    return true;
  }

  const Schedule& schedule_;
  const std::vector<RankProgram>& ranks_;
  bool pairs_;
  std::vector<int> ticks_;  // From 1; 0 for a step that has none.
  std::vector<size_t> placed_;
};

// For each step that sends: the tick of the receiver's last step whose output the sender has used
// by then, or 0. A recv that is posted on that tick cannot be late, whatever the times.
std::vector<int> TicksOfLastReply(const Program& program, const Ticks& ticks) {
  const Schedule& schedule = program.schedule;
  std::vector<int> replies(schedule.index_count());
  for (const RankProgram& rank : program.ranks) {
    std::map<int, int> heard_from;
    for (const Step& step : rank.steps) {
      if (const std::optional<Step> source = schedule.SourceOf(step)) {
        int& heard = heard_from[schedule.RankOf(*source)];
        heard = std::max(heard, ticks.Of(*source));
      }
      if (const std::optional<Step> target = schedule.TargetOf(step))
        replies[schedule.IndexOf(step)] = heard_from[schedule.RankOf(*target)];
    }
  }
  return replies;
}

void AddPostings(const Schedule& schedule, const Ticks& ticks, const std::vector<int>& replies,
                 Mode mode, RankProgram& rank) {
  // Bounds the buffers that wait, where a sender needs no reply.
  const int most_ahead = 3 * schedule.parts() + 2;
  // On streams a step may wait for the recv, so its sender must not in turn wait for that step; and
  // a recv cannot be posted before its size is known.
  const auto ahead = [&](const Step& source, const Step& step) {
    if (!mode.overlap || mode.batch) return 0;
    if (!mode.on_streams)
      return std::min(ticks.Of(source) - replies[schedule.IndexOf(source)], most_ahead);
    return schedule.RankOf(source) < schedule.RankOf(step) && !mode.dynamic_sizes ? 1 : 0;
  };
  const auto half_tick = [&](const Step& step) {
    return 2 * ticks.Of(step) + (mode.overlap && mode.batch && !schedule.SendsToNext(step) ? 1 : 0);
  };
  std::map<int, std::vector<P2pOp>> by_time;
  for (const Step& step : rank.steps) {
    if (const std::optional<Step> source = schedule.SourceOf(step);
        source && schedule.Sends(*source))
      by_time[half_tick(*source) - 2 * ahead(*source, step)].push_back({*source, false});
    if (schedule.Sends(step)) by_time[half_tick(step)].push_back({step, true});
  }
  size_t before = 0;
  for (auto& [time, ops] : by_time) {
    while (before < rank.steps.size() && half_tick(rank.steps[before]) <= time) ++before;
    // One direction first on both sides: with two stages and no tags, only the order tells them
    // apart.
    std::ranges::stable_partition(
        ops, [&](const P2pOp& op) { return schedule.SendsToNext(op.producer); });
    rank.postings.push_back({before, std::move(ops)});
  }
}

absl::Status DescribeDeadlock(const Schedule& schedule, const Step& stuck) {
  Shape working = schedule.shape();
  const int rest = working.micro_batches % working.contiguous;
  const int shortest = rest == 0 ? working.contiguous : rest;
  working.contiguous = 0;
  return Invalid(schedule.Describe(), " would deadlock: rank ", schedule.RankOf(stuck),
                 " waits for the input of the ", Name(stuck.phase), " step of micro-batch ",
                 stuck.micro_batch, " in chunk ", schedule.ChunkOf(stuck), ", because a group of ",
                 shortest, " contiguous micro-batches does not fill ", working.stages,
                 " stages; contiguous ", Schedule::Create(working)->shape().contiguous, " works");
}

}  // namespace

absl::StatusOr<Program> Program::Create(const Shape& shape, Mode mode) {
  FUSECOMM_ASSIGN_OR_RETURN(const Schedule schedule, Schedule::Create(shape));
  Program program{schedule, mode};
  for (int rank = 0; rank < shape.stages; ++rank) program.ranks.push_back({schedule.StepsOf(rank)});

  std::optional<Ticks> ticks;
  if ((!mode.overlap || mode.batch) && shape.chunks > 1 && !schedule.splits_backward())
    ticks.emplace(program, /*pairs=*/true);
  if (!ticks || ticks->FirstStuck()) ticks.emplace(program, /*pairs=*/false);
  if (const std::optional<Step> stuck = ticks->FirstStuck())
    return DescribeDeadlock(schedule, *stuck);
  const std::vector<int> replies = TicksOfLastReply(program, *ticks);
  for (RankProgram& rank : program.ranks) AddPostings(schedule, *ticks, replies, mode, rank);
  return program;
}

}  // namespace fusecomm::pipeline
