#include "pipeline/simulator.h"

#include <algorithm>
#include <array>
#include <deque>
#include <span>

namespace fusecomm::pipeline {
namespace {

class Simulation {
 public:
  Simulation(const Program& program, const Costs& costs, bool one_at_a_time)
      : program_(program),
        schedule_(program.schedule),
        costs_(costs),
        one_at_a_time_(one_at_a_time),
        ranks_(program.ranks.size()),
        transfers_(schedule_.index_count()) {
    timeline_.steps.resize(ranks_.size());
    timeline_.transfers.resize(transfers_.size());
  }

  absl::StatusOr<Timeline> Run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (size_t rank = 0; rank < ranks_.size(); ++rank) {
        while (Advance(rank) || StartQueued(ranks_[rank])) moved = true;
      }
    }
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      const RankProgram& program = program_.ranks[rank];
      const auto ended = [this](const Posting& posting) { return EndOf(posting.ops).has_value(); };
      if (timeline_.steps[rank].size() < program.steps.size() ||
          !std::ranges::all_of(program.postings, ended)) {
        return Invalid("the transfers of ", schedule_.Describe(), " would deadlock: rank ", rank,
                       " stops after ", timeline_.steps[rank].size(), " steps");
      }
      timeline_.length = std::max(timeline_.length, ranks_[rank].now);
    }
    return std::move(timeline_);
  }

 private:
  using P2pOps = std::span<const P2pOp>;  // Of one request.

  struct Transfer {
    int started_ops = 0;
    P2pOps recv_request;
  };
  // A communicator: one for batches, and otherwise one for each of the four directions.
  struct Channel {
    std::deque<std::pair<P2pOps, double>> queued;
    P2pOps running;
  };
  struct Rank {
    double now = 0;
    size_t posted = 0;
    size_t drained = 0;
    P2pOps awaited;
    std::array<Channel, 4> channels;
  };

  std::optional<double> EndOf(P2pOps ops) const {
    double end = 0;
    for (const P2pOp& op : ops) {
      const size_t index = schedule_.IndexOf(op.producer);
      if (transfers_[index].started_ops < 2) return std::nullopt;
      end = std::max(end, timeline_.transfers[index].end);
    }
    return end;
  }

  bool Await(Rank& rank, P2pOps ops) const {
    const std::optional<double> end = EndOf(ops);
    rank.now = std::max(rank.now, end.value_or(0));
    return end.has_value();
  }

  void Start(P2pOps request, double when) {
    for (const P2pOp& op : request) {
      const size_t index = schedule_.IndexOf(op.producer);
      ++transfers_[index].started_ops;
      if (!op.is_send) transfers_[index].recv_request = request;
      Interval& interval = timeline_.transfers[index];
      interval.start = std::max(interval.start, when);
      interval.end = interval.start + costs_.transfer;
    }
  }

  bool StartQueued(Rank& rank) {
    for (Channel& channel : rank.channels) {
      const std::optional<double> free_from =
          channel.queued.empty() ? std::nullopt : EndOf(channel.running);
      if (!free_from) continue;
      channel.running = channel.queued.front().first;
      Start(channel.running, std::max(*free_from, channel.queued.front().second));
      channel.queued.pop_front();
      return true;
    }
    return false;
  }

  void Post(Rank& rank, P2pOps ops) {
    const bool batch = program_.mode.batch;
    const size_t length = batch ? ops.size() : 1;
    for (size_t i = 0; i < ops.size(); i += length) {
      if (one_at_a_time_) {
        const size_t channel =
            batch ? 0 : (ops[i].is_send ? 2 : 0) + (schedule_.SendsToNext(ops[i].producer) ? 1 : 0);
        rank.channels[channel].queued.emplace_back(ops.subspan(i, length), rank.now);
      } else {
        Start(ops.subspan(i, length), rank.now);
      }
    }
    if (!program_.mode.overlap) rank.awaited = ops;
  }

  // Takes the rank's next action, if it can.
  bool Advance(size_t number) {
    Rank& rank = ranks_[number];
    const RankProgram& program = program_.ranks[number];
    std::vector<Interval>& computed = timeline_.steps[number];
    if (!Await(rank, rank.awaited)) return false;
    if (rank.posted < program.postings.size() &&
        program.postings[rank.posted].before == computed.size()) {
      Post(rank, program.postings[rank.posted++].ops);
      return true;
    }
    if (computed.size() == program.steps.size()) return false;

    for (; one_at_a_time_ && program_.mode.on_streams && rank.drained < rank.posted;
         ++rank.drained) {
      if (!Await(rank, program.postings[rank.drained].ops)) return false;
    }
    const Step& step = program.steps[computed.size()];
    if (const std::optional<Step> source = schedule_.SourceOf(step);
        source && schedule_.Sends(*source)) {
      const P2pOps request = transfers_[schedule_.IndexOf(*source)].recv_request;
      if (request.empty() || !Await(rank, request)) return false;
    }
    computed.push_back({rank.now, rank.now + costs_.Of(step.phase)});
    rank.now = computed.back().end;
    return true;
  }

  const Program& program_;
  const Schedule& schedule_;
  const Costs costs_;
  const bool one_at_a_time_;
  std::vector<Rank> ranks_;
  std::vector<Transfer> transfers_;
  Timeline timeline_;
};

}  // namespace

absl::StatusOr<Timeline> Simulate(const Program& program, const Costs& costs, bool one_at_a_time) {
  return Simulation(program, costs, one_at_a_time).Run();
}

absl::StatusOr<Summary> Summarise(const Program& program, const Costs& costs) {
  const Shape& shape = program.schedule.shape();
  FUSECOMM_ASSIGN_OR_RETURN(const Timeline real, Simulate(program, costs));
  FUSECOMM_ASSIGN_OR_RETURN(const Program unhindered, Program::Create(shape, {}));
  FUSECOMM_ASSIGN_OR_RETURN(
      const Timeline ideal,
      Simulate(unhindered, {costs.forward, costs.backward, 0, costs.weights}));
  const double busy = (costs.forward + costs.backward) * shape.micro_batches * shape.chunks;
  Summary summary{.step = real.length,
                  .bubble_fraction = busy > 0 ? (ideal.length - busy) / busy : 0,
                  .exposed = real.length - ideal.length};
  for (int rank = 0; rank < shape.stages; ++rank) {
    summary.peak_activations =
        std::max(summary.peak_activations, PeakActivations(program.ranks[rank].steps));
    summary.steady_idle += SteadyIdle(program.ranks[rank].steps, real.steps[rank]) / shape.stages;
  }
  return summary;
}

double SteadyIdle(const std::vector<Step>& steps, const std::vector<Interval>& times) {
  double idle = 0;
  double until_last_forward = 0;
  for (size_t i = std::ranges::find_if_not(steps, &Step::forward) - steps.begin() + 1;
       i < steps.size(); ++i) {
    idle += times[i].start - times[i - 1].end;
    if (steps[i].forward()) until_last_forward = idle;
  }
  return until_last_forward;
}

}  // namespace fusecomm::pipeline
