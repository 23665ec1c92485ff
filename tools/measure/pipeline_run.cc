#include "tools/measure/pipeline_run.h"

#include <sys/prctl.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <thread>

#include "capi/boundary.h"
#include "pipeline/runner.h"

namespace fusecomm::tools {
namespace {

using pipeline::Turn;

// Completes each request a fixed time after its real transfer, without taking a core.
class SlowLink {
 public:
  SlowLink(Engine& engine, Duration delay)
      : engine_(engine),
        delay_(delay),
        thread_([this](const std::stop_token& stop) { Loop(stop); }) {}

  RequestPtr Delay(const RequestPtr& real) {
    const auto delayed = std::make_shared<Promise>(engine_);
    real->OnCompletion([this, delayed](const absl::Status& status) {
      const std::scoped_lock lock(mutex_);
      in_flight_.push_back({Now() + delay_, delayed, status});
      changed_.notify_one();
    });
    return delayed;
  }

 private:
  struct InFlight {
    Time arrival;
    std::shared_ptr<Promise> request;
    absl::Status status;
  };

  void Loop(const std::stop_token& stop) {
    for (std::unique_lock lock(mutex_);
         changed_.wait(lock, stop, [this] { return !in_flight_.empty(); }); lock.lock()) {
      const InFlight next = std::move(in_flight_.front());
      in_flight_.pop_front();
      lock.unlock();
      std::this_thread::sleep_until(next.arrival);
      next.request->Resolve(next.status);
    }
  }

  Engine& engine_;
  const Duration delay_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<InFlight> in_flight_;
  std::jthread thread_;
};

// Part p computes w_p x + 1 for a few values spread over the message; the loss is half their
// squares.
class ToyModel {
 public:
  ToyModel(int parts, size_t message_bytes)
      : stride_(message_bytes / sizeof(double) / kValues), gradients_(parts) {}

  static constexpr size_t kValues = 64;
  const std::vector<double>& gradients() const { return gradients_; }

  void Compute(Turn& turn) {
    const auto [phase, micro_batch, part] = turn.step;
    const bool forward = turn.step.forward();
    for (size_t i = 0; i < kValues; ++i) {
      const double x = part == 0 ? Sample(micro_batch, i) : At(turn.forward_input, i);
      const double y = Weight(part) * x + 1;
      double result = y;
      if (forward && turn.output.empty()) turn.loss += y * y / 2;
      if (!forward) {
        const double slope = turn.input.empty() ? y : At(turn.input, i);
        if (turn.step.is_last_use()) gradients_[part] += slope * x;
        result = slope * Weight(part);
      }
      if (!turn.output.empty()) reinterpret_cast<double*>(turn.output.data())[i * stride_] = result;
    }
  }

  // The whole model in one process, by the chain rule.
  static std::vector<double> ReferenceGradients(int parts, int micro_batches) {
    std::vector<double> gradients(parts);
    std::vector<double> inputs(parts + 1);
    for (int micro_batch = 0; micro_batch < micro_batches; ++micro_batch) {
      for (size_t i = 0; i < kValues; ++i) {
        inputs[0] = Sample(micro_batch, i);
        for (int part = 0; part < parts; ++part) inputs[part + 1] = Weight(part) * inputs[part] + 1;
        double slope = inputs[parts];
        for (int part = parts; part-- > 0; slope *= Weight(part))
          gradients[part] += slope * inputs[part];
      }
    }
    return gradients;
  }

 private:
  static double Weight(int part) { return 1 - 1 / (part + 3.0); }
  static double Sample(int micro_batch, size_t index) {
    return static_cast<double>(MixHash(micro_batch, index) % 1000) / 999;
  }
  double At(std::span<const std::byte> message, size_t index) const {
    return reinterpret_cast<const double*>(message.data())[index * stride_];
  }

  size_t stride_;
  std::vector<double> gradients_;
};

}  // namespace

// Between the first two stages.
double MeasureLinkMs(const BenchmarkGroup& group, size_t message_bytes) {
  std::vector<std::byte> message(message_bytes);
  std::vector<double> samples(9);
  for (size_t i = 0; i < samples.size() && group.rank() < 2 && group.size() > 1; ++i) {
    const Time start = Now();
    for (int sender = 0; sender < 2; ++sender) {
      const fusecomm_message half{group.rank() == sender ? 1 : 0,
                                  1 - group.rank(),
                                  0,
                                  message.data(),
                                  message_bytes,
                                  FUSECOMM_UINT8};
      cpp::Check(fusecomm_send_recv(group.comm(), &half, 1, nullptr, nullptr));
    }
    samples[i] = ToSeconds(Now() - start) * 1e3 / 2;
  }
  return group.Combine(Spread::Of(samples).median, FUSECOMM_MAX);
}

absl::StatusOr<PipelineResult> RunPipeline(const BenchmarkGroup& group,
                                           const pipeline::Program& program,
                                           const PipelineSetting& setting) {
  prctl(PR_SET_TIMERSLACK, 1);
  const std::shared_ptr<Communicator>& comm = group.comm()->comm;
  const pipeline::Schedule& schedule = program.schedule;
  SlowLink link(comm->runtime()->engine(), FromSeconds(setting.ms.transfer / 1e3));
  pipeline::ExchangeOptions options{.mode = program.mode};
  if (setting.ms.transfer > 0)
    options.link = [&link](const RequestPtr& real) { return link.Delay(real); };
  FUSECOMM_ASSIGN_OR_RETURN(
      pipeline::Runner runner,
      pipeline::Runner::Create(comm, schedule.shape(), options, /*tied=*/false));
  const std::vector<double> reference =
      ToyModel::ReferenceGradients(schedule.parts(), schedule.shape().micro_batches);

  std::vector<double> step_ms;
  std::vector<double> idle_ms;
  bool right = true;
  for (int step = 0; step <= setting.steps; ++step) {
    ToyModel model(schedule.parts(), setting.message_bytes);
    std::vector<pipeline::Interval> computed;
    group.Barrier();
    const Time start = Now();
    const auto elapsed_ms = [start] { return ToSeconds(Now() - start) * 1e3; };
    const auto compute = [&](Turn& turn) {
      const double begun = elapsed_ms();
      model.Compute(turn);
      std::this_thread::sleep_until(start +
                                    FromSeconds((begun + setting.ms.Of(turn.step.phase)) / 1e3));
      computed.push_back({begun, elapsed_ms()});
      return absl::OkStatus();
    };
    FUSECOMM_RETURN_IF_ERROR(
        runner.Run({[&](int, int) { return setting.message_bytes; }, compute}, /*evaluation=*/false)
            .status());
    const double own_ms = elapsed_ms();
    for (int chunk = 0; chunk < schedule.shape().chunks; ++chunk) {
      const int part = schedule.PartOf(group.rank(), chunk);
      right &= model.gradients()[part] == reference[part];
    }
    if (step == 0) continue;
    step_ms.push_back(group.Combine(own_ms, FUSECOMM_MAX));
    idle_ms.push_back(group.Combine(
        pipeline::SteadyIdle(program.ranks[group.rank()].steps, computed), FUSECOMM_AVG));
  }
  return PipelineResult{Spread::Of(step_ms).median, Spread::Of(idle_ms).median,
                        group.Combine(right ? 1 : 0, FUSECOMM_MIN) == 1};
}

}  // namespace fusecomm::tools
