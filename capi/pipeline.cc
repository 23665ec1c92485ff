#include <cmath>

#include "capi/boundary.h"
#include "capi/sync.h"
#include "pipeline/checker.h"
#include "pipeline/runner.h"
#include "pipeline/simulator.h"

using namespace fusecomm;
using namespace fusecomm::capi;
using namespace fusecomm::pipeline;

struct fusecomm_exchange {
  Exchange exchange;
};

struct fusecomm_pipeline {
  Runner runner;
};

namespace {

struct Options {
  Shape shape;
  ExchangeOptions exchange;
  bool tied;
};

absl::StatusOr<Options> OptionsOf(const fusecomm_pipeline_options* given, int default_stages) {
  FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_pipeline_options known, ReadSized(given));
  if (known.schedule < FUSECOMM_SCHEDULE_1F1B || known.schedule > FUSECOMM_SCHEDULE_ZB_V) {
    return Invalid("schedule ", known.schedule, " is not one of the FUSECOMM_SCHEDULE_* values");
  }
  FUSECOMM_ASSIGN_OR_RETURN(const BufferLocation location, LocationOf(known.memory, known.stream));
  const auto or_else = [](int value, int otherwise) { return value == 0 ? otherwise : value; };
  return Options{
      {static_cast<Order>(known.schedule), or_else(known.stages, default_stages),
       or_else(known.micro_batches, 1),
       or_else(known.chunks, known.schedule == FUSECOMM_SCHEDULE_ZB_V ? 2 : 1), known.contiguous},
      {.mode = {.overlap = known.no_overlap == 0,
                .batch = known.batch != 0,
                .dynamic_sizes = known.dynamic_sizes != 0},
       .location = location},
      known.tied != 0};
}

absl::StatusOr<Program> ProgramOf(const fusecomm_pipeline_options* given) {
  FUSECOMM_ASSIGN_OR_RETURN(const Options options, OptionsOf(given, 0));
  FUSECOMM_ASSIGN_OR_RETURN(Program program, Program::Create(options.shape, options.exchange.mode));
  FUSECOMM_RETURN_IF_ERROR(Check(program));
  return program;
}

std::string Because(const char* error, int result) {
  return error != nullptr ? absl::StrCat(": ", error) : absl::StrCat(" with ", result);
}

struct RunningTurn {
  Turn& own;
  fusecomm_turn shown;
};
thread_local RunningTurn* current_turn = nullptr;

absl::Status CallBack(const fusecomm_pipeline_work& work, const Schedule& schedule, Turn& turn) {
  const Step& step = turn.step;
  RunningTurn running{turn,
                      {.struct_size = sizeof(fusecomm_turn),
                       .micro_batch = step.micro_batch,
                       .chunk = schedule.ChunkOf(step),
                       .part = step.part,
                       .input = turn.input.data(),
                       .input_bytes = turn.input.size(),
                       .output = turn.output.data(),
                       .output_bytes = turn.output.size(),
                       .forward_input = turn.forward_input.data(),
                       .loss_weight = turn.loss_weight,
                       .input_description = turn.input_description.data(),
                       .input_description_bytes = turn.input_description.size()}};
  const fusecomm_turn& shown = running.shown;
  const auto callback = step.forward()                         ? work.forward
                        : step.phase == Phase::kWeightGradient ? work.backward_weights
                                                               : work.backward;
  RunningTurn* const outer = std::exchange(current_turn, &running);
  const int result = callback(work.context, &running.shown);
  current_turn = outer;
  if (result != 0) {
    return Error(absl::StatusCode::kAborted, "the ", Name(step.phase), " step of micro-batch ",
                 step.micro_batch, " in part ", step.part, " failed", Because(shown.error, result));
  }
  FUSECOMM_RETURN_IF_ERROR(ValidateBuffer("output_description", shown.output_description,
                                          shown.output_description_bytes, DType::kUint8));
  turn.loss = shown.loss;
  turn.loss_weight = shown.loss_weight;
  turn.output_description = {static_cast<const char*>(shown.output_description),
                             shown.output_description_bytes};
  return absl::OkStatus();
}

absl::Status EndBackward(const fusecomm_pipeline_work& work) {
  const char* error = nullptr;
  const int result = work.end_of_backward(work.context, &error);
  if (result == 0) return absl::OkStatus();
  return Error(absl::StatusCode::kAborted, "the end of backward failed", Because(error, result));
}

// `show` turns a step into what the caller lists.
template <typename Shown, typename Show>
absl::Status ListSteps(const Program& program, int rank, Shown* listed, size_t capacity,
                       size_t* count, Show show) {
  FUSECOMM_REQUIRE(count);
  if (capacity > 0 && listed == nullptr) return Invalid("the list for the steps is null");
  if (static_cast<size_t>(rank) >= program.ranks.size())
    return Invalid("rank ", rank, " is not one of ", program.ranks.size(), " stages");
  const std::vector<Step>& own = program.ranks[rank].steps;
  *count = own.size();
  if (capacity >= own.size()) std::ranges::transform(own, listed, show);
  return absl::OkStatus();
}

fusecomm_status Run(fusecomm_pipeline* pipeline, const fusecomm_pipeline_work* given, double* loss,
                    bool evaluation) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(pipeline);
    FUSECOMM_RETURN_IF_ERROR(pipeline->runner.comm().CheckProcess());
    FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_pipeline_work work, ReadSized(given));
    const Program& program = pipeline->runner.program();
    const Schedule& schedule = program.schedule;
    if (!program.mode.dynamic_sizes) FUSECOMM_REQUIRE(work.output_bytes);
    FUSECOMM_REQUIRE(work.forward);
    if (!evaluation) FUSECOMM_REQUIRE(work.backward);
    if (!evaluation && schedule.splits_backward()) FUSECOMM_REQUIRE(work.backward_weights);
    Work known{.output_bytes =
                   [&](int micro_batch, int part) {
                     return work.output_bytes(work.context, micro_batch, part);
                   },
               .compute = [&](Turn& turn) { return CallBack(work, schedule, turn); },
               .tied = {static_cast<std::byte*>(work.tied_gradient), work.tied_count,
                        DType{work.tied_dtype}}};
    if (work.end_of_backward != nullptr) known.end_of_backward = [&] { return EndBackward(work); };
    for (int chunk = 0; work.syncs != nullptr && chunk < schedule.shape().chunks; ++chunk) {
      known.syncs.push_back(work.syncs[chunk] == nullptr ? nullptr : work.syncs[chunk]->sync.get());
    }
    FUSECOMM_ASSIGN_OR_RETURN(const double mean, pipeline->runner.Run(known, evaluation));
    if (loss != nullptr) *loss = mean;
    return absl::OkStatus();
  });
}

}  // namespace

fusecomm_status fusecomm_schedule_steps(const fusecomm_pipeline_options* options, int rank,
                                        fusecomm_step* steps, size_t capacity, size_t* count) {
  return Guarded([&] {
    FUSECOMM_ASSIGN_OR_RETURN(const Program program, ProgramOf(options));
    if (program.schedule.splits_backward())
      return Invalid("this schedule splits backward; list it with fusecomm_schedule_actions()");
    return ListSteps(program, rank, steps, capacity, count, [&](const Step& step) {
      return fusecomm_step{step.forward() ? 1 : 0, step.micro_batch,
                           program.schedule.ChunkOf(step)};
    });
  });
}

fusecomm_status fusecomm_schedule_actions(const fusecomm_pipeline_options* options, int rank,
                                          fusecomm_action* actions, size_t capacity,
                                          size_t* count) {
  return Guarded([&] {
    FUSECOMM_ASSIGN_OR_RETURN(const Program program, ProgramOf(options));
    return ListSteps(program, rank, actions, capacity, count, [&](const Step& step) {
      return fusecomm_action{static_cast<fusecomm_phase>(step.phase), step.micro_batch,
                             program.schedule.ChunkOf(step), step.part};
    });
  });
}

fusecomm_status fusecomm_schedule_simulate(const fusecomm_pipeline_options* options, double forward,
                                           double backward, double transfer,
                                           fusecomm_forecast* forecast) {
  return fusecomm_schedule_simulate_split(options, forward, backward / 2, backward / 2, transfer,
                                          forecast);
}

fusecomm_status fusecomm_schedule_simulate_split(const fusecomm_pipeline_options* options,
                                                 double forward, double input_gradient,
                                                 double weight_gradient, double transfer,
                                                 fusecomm_forecast* forecast) {
  return Guarded([&] {
    for (const double time :
         {forward, input_gradient + weight_gradient, input_gradient, weight_gradient, transfer}) {
      if (!std::isfinite(time) || time < 0)
        return Invalid("a time is ", time, "; it must be finite, and not negative");
    }
    FUSECOMM_ASSIGN_OR_RETURN(const Program program, ProgramOf(options));
    FUSECOMM_ASSIGN_OR_RETURN(
        const Summary summary,
        Summarise(program, {forward, input_gradient + weight_gradient, transfer, weight_gradient}));
    return WriteSized(
        {0, summary.step, summary.bubble_fraction, summary.exposed, summary.peak_activations},
        forecast);
  });
}

fusecomm_status fusecomm_exchange_create(fusecomm_comm* comm,
                                         const fusecomm_pipeline_options* options,
                                         fusecomm_exchange** exchange) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(exchange);
    *exchange = nullptr;
    FUSECOMM_REQUIRE(comm);
    FUSECOMM_RETURN_IF_ERROR(comm->comm->CheckProcess());
    FUSECOMM_ASSIGN_OR_RETURN(const Options known, OptionsOf(options, comm->comm->size()));
    FUSECOMM_ASSIGN_OR_RETURN(Exchange created, Exchange::Create(comm->comm, known.exchange));
    *exchange = new fusecomm_exchange{std::move(created)};
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_exchange_post(fusecomm_exchange* exchange,
                                       const fusecomm_transfer* transfers, size_t count,
                                       fusecomm_request** requests) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(exchange);
    FUSECOMM_RETURN_IF_ERROR(exchange->exchange.comm().CheckProcess());
    if (count > 0) FUSECOMM_REQUIRE(transfers);
    if (requests != nullptr) std::fill_n(requests, count, nullptr);
    std::vector<Transfer> known;
    for (const auto& [direction, data, bytes] : std::span(transfers, count)) {
      if (direction < FUSECOMM_SEND_FORWARD || direction > FUSECOMM_RECV_BACKWARD)
        return Invalid("direction ", direction, " is not one of 0 to 3");
      known.push_back({static_cast<Direction>(direction), data, bytes});
    }
    std::vector<RequestPtr> started(count);
    absl::Status status = exchange->exchange.Post(known, started);
    if (requests == nullptr || !status.ok()) status.Update(WaitAll(started));
    for (size_t i = 0; i < count && requests != nullptr && status.ok(); ++i)
      requests[i] = new fusecomm_request{started[i]};
    return status;
  });
}

fusecomm_status fusecomm_exchange_destroy(fusecomm_exchange* exchange) {
  return DestroyHandle(exchange, exchange != nullptr && exchange->exchange.comm().inherited(),
                       absl::OkStatus);
}

fusecomm_status fusecomm_relay_loss(fusecomm_comm* comm, double* loss, int evaluation,
                                    fusecomm_request** request) {
  return Guarded([&] {
    if (request != nullptr) *request = nullptr;
    FUSECOMM_REQUIRE(comm);
    FUSECOMM_REQUIRE(loss);
    FUSECOMM_RETURN_IF_ERROR(comm->comm->CheckProcess());
    FUSECOMM_ASSIGN_OR_RETURN(const RequestPtr relay, RelayLoss(*comm->comm, comm->comm->size() - 1,
                                                                loss, evaluation != 0));
    return request == nullptr ? relay->Wait() : HandOut(relay, request);
  });
}

fusecomm_status fusecomm_pipeline_create(fusecomm_comm* comm,
                                         const fusecomm_pipeline_options* options,
                                         fusecomm_pipeline** pipeline) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(pipeline);
    *pipeline = nullptr;
    FUSECOMM_REQUIRE(comm);
    FUSECOMM_RETURN_IF_ERROR(comm->comm->CheckProcess());
    FUSECOMM_ASSIGN_OR_RETURN(const Options known, OptionsOf(options, comm->comm->size()));
    FUSECOMM_ASSIGN_OR_RETURN(Runner runner,
                              Runner::Create(comm->comm, known.shape, known.exchange, known.tied));
    *pipeline = new fusecomm_pipeline{std::move(runner)};
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_pipeline_set_micro_batches(fusecomm_pipeline* pipeline, int count) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(pipeline);
    return pipeline->runner.SetMicroBatches(count);
  });
}

fusecomm_status fusecomm_turn_allocate(fusecomm_turn* turn, size_t bytes) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(turn);
    if (current_turn == nullptr || turn != &current_turn->shown)
      return Invalid("that is not the turn of this thread's running callback");
    FUSECOMM_RETURN_IF_ERROR(current_turn->own.Allocate(bytes));
    turn->output = current_turn->own.output.data();
    turn->output_bytes = bytes;
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_pipeline_train(fusecomm_pipeline* pipeline,
                                        const fusecomm_pipeline_work* work, double* loss) {
  return Run(pipeline, work, loss, /*evaluation=*/false);
}

fusecomm_status fusecomm_pipeline_sum_tied(fusecomm_pipeline* pipeline, void* gradient,
                                           size_t count, fusecomm_dtype dtype, int* produced) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(pipeline);
    FUSECOMM_REQUIRE(produced);
    const Elements elements{static_cast<std::byte*>(gradient), count, DType{dtype}};
    FUSECOMM_ASSIGN_OR_RETURN(*produced, pipeline->runner.SumTied(elements, *produced != 0));
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_pipeline_evaluate(fusecomm_pipeline* pipeline,
                                           const fusecomm_pipeline_work* work, double* loss) {
  return Run(pipeline, work, loss, /*evaluation=*/true);
}

fusecomm_status fusecomm_pipeline_destroy(fusecomm_pipeline* pipeline) {
  return DestroyHandle(pipeline, pipeline != nullptr && pipeline->runner.comm().inherited(),
                       absl::OkStatus);
}
