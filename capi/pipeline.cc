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
  if (known.schedule != FUSECOMM_SCHEDULE_1F1B &&
      known.schedule != FUSECOMM_SCHEDULE_ALL_FORWARD_ALL_BACKWARD) {
    return Invalid("schedule ", known.schedule, " is not one of the FUSECOMM_SCHEDULE_* values");
  }
  FUSECOMM_ASSIGN_OR_RETURN(const BufferLocation location, LocationOf(known.memory, known.stream));
  const auto or_else = [](int value, int otherwise) { return value == 0 ? otherwise : value; };
  return Options{{static_cast<Order>(known.schedule), or_else(known.stages, default_stages),
                  or_else(known.micro_batches, 1), or_else(known.chunks, 1), known.contiguous},
                 {.mode = {known.no_overlap == 0, known.batch != 0}, .location = location},
                 known.tied != 0};
}

absl::StatusOr<Program> ProgramOf(const fusecomm_pipeline_options* given) {
  FUSECOMM_ASSIGN_OR_RETURN(const Options options, OptionsOf(given, 0));
  FUSECOMM_ASSIGN_OR_RETURN(Program program, Program::Create(options.shape, options.exchange.mode));
  FUSECOMM_RETURN_IF_ERROR(Check(program));
  return program;
}

absl::Status CallBack(const fusecomm_pipeline_work& work, const Schedule& schedule, Turn& turn) {
  const Step& step = turn.step;
  fusecomm_turn shown{sizeof(shown),
                      step.micro_batch,
                      schedule.ChunkOf(step),
                      step.part,
                      0,
                      turn.input.data(),
                      turn.input.size(),
                      turn.output.data(),
                      turn.output.size(),
                      turn.forward_input.data()};
  const int result = (step.forward ? work.forward : work.backward)(work.context, &shown);
  turn.loss = shown.loss;
  if (result == 0) return absl::OkStatus();
  return Error(absl::StatusCode::kAborted, "the ", step.forward ? "forward" : "backward",
               " step of micro-batch ", step.micro_batch, " in part ", step.part, " failed with ",
               result);
}

fusecomm_status Run(fusecomm_pipeline* pipeline, const fusecomm_pipeline_work* given, double* loss,
                    bool evaluation) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(pipeline);
    FUSECOMM_RETURN_IF_ERROR(pipeline->runner.comm().CheckProcess());
    FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_pipeline_work work, ReadSized(given));
    FUSECOMM_REQUIRE(work.output_bytes);
    FUSECOMM_REQUIRE(work.forward);
    if (!evaluation) FUSECOMM_REQUIRE(work.backward);
    const Schedule& schedule = pipeline->runner.schedule();
    Work known{.output_bytes =
                   [&](int micro_batch, int part) {
                     return work.output_bytes(work.context, micro_batch, part);
                   },
               .compute = [&](Turn& turn) { return CallBack(work, schedule, turn); },
               .tied = {static_cast<std::byte*>(work.tied_gradient), work.tied_count,
                        DType{work.tied_dtype}}};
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
    FUSECOMM_REQUIRE(count);
    if (capacity > 0) FUSECOMM_REQUIRE(steps);
    FUSECOMM_ASSIGN_OR_RETURN(const Program program, ProgramOf(options));
    if (static_cast<size_t>(rank) >= program.ranks.size())
      return Invalid("rank ", rank, " is not one of ", program.ranks.size(), " stages");
    const std::vector<Step>& own = program.ranks[rank].steps;
    *count = own.size();
    for (size_t i = 0; i < own.size() && capacity >= own.size(); ++i)
      steps[i] = {own[i].forward ? 1 : 0, own[i].micro_batch, program.schedule.ChunkOf(own[i])};
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_schedule_simulate(const fusecomm_pipeline_options* options, double forward,
                                           double backward, double transfer,
                                           fusecomm_forecast* forecast) {
  return Guarded([&] {
    for (const double time : {forward, backward, transfer}) {
      if (!std::isfinite(time) || time < 0)
        return Invalid("a time is ", time, "; it must be finite, and not negative");
    }
    FUSECOMM_ASSIGN_OR_RETURN(const Program program, ProgramOf(options));
    FUSECOMM_ASSIGN_OR_RETURN(const Summary summary,
                              Summarise(program, {forward, backward, transfer}));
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
    FUSECOMM_ASSIGN_OR_RETURN(const RequestPtr relay,
                              RelayLoss(*comm->comm, loss, evaluation != 0));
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
    FUSECOMM_ASSIGN_OR_RETURN(const Options known, OptionsOf(options, comm->comm->size()));
    FUSECOMM_ASSIGN_OR_RETURN(Runner runner,
                              Runner::Create(comm->comm, known.shape, known.exchange, known.tied));
    *pipeline = new fusecomm_pipeline{std::move(runner)};
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_pipeline_train(fusecomm_pipeline* pipeline,
                                        const fusecomm_pipeline_work* work, double* loss) {
  return Run(pipeline, work, loss, /*evaluation=*/false);
}

fusecomm_status fusecomm_pipeline_evaluate(fusecomm_pipeline* pipeline,
                                           const fusecomm_pipeline_work* work, double* loss) {
  return Run(pipeline, work, loss, /*evaluation=*/true);
}

fusecomm_status fusecomm_pipeline_destroy(fusecomm_pipeline* pipeline) {
  return DestroyHandle(pipeline, pipeline != nullptr && pipeline->runner.comm().inherited(),
                       absl::OkStatus);
}
