#include "pipeline/runner.h"

#include <cmath>

#include "comm/groups/groups.h"
#include "comm/monitor/tracer.h"
#include "pipeline/checker.h"

namespace fusecomm::pipeline {

absl::Status Turn::Allocate(size_t bytes) {
  if (allocator == nullptr)
    return Invalid("a turn allocates only with dynamic_sizes, once, and if it has an output");
  FUSECOMM_ASSIGN_OR_RETURN(output, allocator->Allocate(step, bytes));
  allocator = nullptr;
  return absl::OkStatus();
}

// One run through the schedule.
class Runner::Pass {
 public:
  Pass(Runner& runner, const Work& work, bool evaluation)
      : runner_(runner),
        comm_(runner.comm()),
        work_(work),
        evaluation_(evaluation),
        program_(evaluation ? runner.programs_.evaluation : runner.programs_.training),
        schedule_(program_.schedule),
        loss_holder_(schedule_.RankOf(schedule_.parts() - 1)),
        transfers_(program_, runner.exchange_, *runner.pool_) {}

  absl::StatusOr<double> Run() {
    absl::Status status = Execute();
    if (!status.ok()) {
      runner_.exchange_.Abort(status.message());
      if (runner_.ends_ != nullptr) runner_.ends_->Abort(status.message());
    }
    status.Update(transfers_.Drain());
    status.Update(WaitAll({&loss_request_, 1}));
    FUSECOMM_RETURN_IF_ERROR(status);
    return evaluation_ || comm_.rank() == 0 || comm_.rank() == comm_.size() - 1 ? loss_ : NAN;
  }

 private:
  GradientSync* SyncOf(size_t chunk) const {
    return evaluation_ || chunk >= work_.syncs.size() ? nullptr : work_.syncs[chunk];
  }

  absl::Status Execute() {
    for (size_t chunk = 0; chunk < work_.syncs.size(); ++chunk) {
      if (SyncOf(chunk) != nullptr)
        FUSECOMM_RETURN_IF_ERROR(SyncOf(chunk)->SetMicroBatches(schedule_.shape().micro_batches));
    }
    if (comm_.rank() != loss_holder_) FUSECOMM_RETURN_IF_ERROR(StartLossRelay());
    const RankProgram& own = program_.ranks[comm_.rank()];
    auto posting = own.postings.begin();
    for (size_t i = 0; i <= own.steps.size(); ++i) {
      for (; posting != own.postings.end() && posting->before == i; ++posting)
        FUSECOMM_RETURN_IF_ERROR(Post(posting->ops));
      if (i < own.steps.size()) FUSECOMM_RETURN_IF_ERROR(Compute(own.steps[i]));
    }
    if (evaluation_) return absl::OkStatus();
    runner_.has_summed_tied_ = false;
    if (work_.end_of_backward) FUSECOMM_RETURN_IF_ERROR(work_.end_of_backward());
    for (GradientSync* const sync : work_.syncs) {
      if (sync != nullptr) FUSECOMM_RETURN_IF_ERROR(sync->Finish());
    }
    if (runner_.ends_ == nullptr || runner_.has_summed_tied_) return absl::OkStatus();
    return runner_.SumTied(work_.tied, /*produced=*/true).status();
  }

  absl::Status StartLossRelay() {
    FUSECOMM_ASSIGN_OR_RETURN(loss_request_, RelayLoss(comm_, loss_holder_, &loss_, evaluation_));
    return absl::OkStatus();
  }

  // A gradient is as large as the activation that it belongs to.
  size_t FixedBytesOf(const Step& producer) const {
    return work_.output_bytes(producer.micro_batch, producer.part - (producer.forward() ? 0 : 1));
  }

  absl::Status Post(const std::vector<P2pOp>& ops) {
    for (const auto& [producer, is_send] : ops) {
      if (!is_send && !program_.mode.dynamic_sizes)
        FUSECOMM_RETURN_IF_ERROR(transfers_.Allocate(producer, FixedBytesOf(producer)).status());
    }
    return transfers_.Post(ops);
  }

  absl::Status Compute(const Step& step) {
    Turn turn{step};
    const std::optional<Step> source = schedule_.SourceOf(
        step.phase == Phase::kWeightGradient ? step.In(Phase::kInputGradient) : step);
    const std::optional<Step> forward_source = schedule_.SourceOf(step.In(Phase::kForward));
    if (source) {
      FUSECOMM_ASSIGN_OR_RETURN(const Transfers::Arrival arrival, transfers_.Await(*source));
      turn.input = arrival.data;
      turn.input_description = arrival.description;
    }
    if (forward_source) turn.forward_input = transfers_.DataOf(*forward_source);
    FUSECOMM_RETURN_IF_ERROR(CallBack(turn));
    for (const std::optional<Step>& used : {source, forward_source}) {
      if (used && (evaluation_ || step.is_last_use())) transfers_.Release(*used);
    }

    if (step.forward() && step.part == schedule_.parts() - 1) return AddLoss(turn);
    GradientSync* const sync = SyncOf(schedule_.ChunkOf(step));
    if (sync == nullptr || !step.is_last_use()) return absl::OkStatus();
    if (!IsLastMicroBatch(step)) return sync->NextMicroBatch();
    return work_.end_of_backward ? absl::OkStatus() : sync->Flush();
  }

  absl::Status CallBack(Turn& turn) {
    const Step& step = turn.step;
    const bool has_output = schedule_.TargetOf(step).has_value();
    const bool dynamic = program_.mode.dynamic_sizes;
    if (has_output) turn.allocator = &transfers_;
    if (has_output && !dynamic) FUSECOMM_RETURN_IF_ERROR(turn.Allocate(FixedBytesOf(step)));
    const Time start = Now();
    FUSECOMM_RETURN_IF_ERROR(work_.compute(turn));
    if (turn.allocator != nullptr) FUSECOMM_RETURN_IF_ERROR(turn.Allocate(0));
    if (has_output && dynamic) transfers_.Describe(step, turn.output_description);
    if (Tracer* const tracer = comm_.settings().tracer) {
      tracer->Record("pipeline",
                     absl::StrCat(Name(step.phase), " ", step.micro_batch, ", chunk ",
                                  schedule_.ChunkOf(step)),
                     start, turn.output.size());
    }
    return absl::OkStatus();
  }

  bool IsLastMicroBatch(const Step& step) const {
    return step.micro_batch == schedule_.shape().micro_batches - 1;
  }

  absl::Status AddLoss(const Turn& turn) {
    if (!std::isfinite(turn.loss_weight) || turn.loss_weight < 0)
      return Invalid("the loss of micro-batch ", turn.step.micro_batch, " has the weight ",
                     turn.loss_weight);
    if (turn.loss_weight > 0) loss_ += turn.loss * turn.loss_weight;
    loss_weights_ += turn.loss_weight;
    if (!IsLastMicroBatch(turn.step)) return absl::OkStatus();
    if (loss_weights_ > 0) loss_ /= loss_weights_;
    return StartLossRelay();
  }

  Runner& runner_;
  Communicator& comm_;
  const Work& work_;
  const bool evaluation_;
  const Program& program_;
  const Schedule& schedule_;
  const int loss_holder_;
  Transfers transfers_;
  double loss_ = 0;
  double loss_weights_ = 0;
  RequestPtr loss_request_;
};

absl::StatusOr<Runner::Programs> Runner::Programs::Create(Shape shape, Mode mode) {
  FUSECOMM_ASSIGN_OR_RETURN(Program training, Program::Create(shape, mode));
  shape.forward_only = true;
  FUSECOMM_ASSIGN_OR_RETURN(Program evaluation, Program::Create(shape, mode));
  FUSECOMM_RETURN_IF_ERROR(Check(training));
  FUSECOMM_RETURN_IF_ERROR(Check(evaluation));
  return Programs{std::move(training), std::move(evaluation)};
}

absl::StatusOr<Runner> Runner::Create(const std::shared_ptr<Communicator>& comm, const Shape& shape,
                                      ExchangeOptions options, bool tied) {
  if (shape.stages != comm->size())
    return Invalid("there are ", shape.stages, " stages, but the communicator has ", comm->size(),
                   " ranks");
  if (tied && shape.order == Order::kZeroBubbleV)
    return Invalid("in ZB-V the first rank has both ends of the model, so leave `tied` out");
  options.mode.on_streams = comm->BackendFor(options.location.memory).on_stream();
  FUSECOMM_ASSIGN_OR_RETURN(Programs programs, Programs::Create(shape, options.mode));
  const Schedule& schedule = programs.training.schedule;
  const std::string label = absl::StrCat(schedule.Describe(), tied ? ", tied" : "",
                                         options.mode.dynamic_sizes ? ", dynamic sizes" : "");
  FUSECOMM_RETURN_IF_ERROR(comm->Run(Call{.label = label}));

  options.wraps = shape.chunks > 1 && !schedule.is_v();
  FUSECOMM_ASSIGN_OR_RETURN(Exchange exchange, Exchange::Create(comm, std::move(options)));
  Runner runner(shape, std::move(programs), std::move(exchange));
  runner.tied_ = tied;
  const std::array ends = {0, comm->size() - 1};
  if (tied && comm->size() > 1 && (comm->rank() == ends[0] || comm->rank() == ends[1])) {
    FUSECOMM_ASSIGN_OR_RETURN(runner.ends_, CreateGroup(*comm, ends, GroupSettings(*comm)));
  }
  return runner;
}

absl::Status Runner::SetMicroBatches(int count) {
  Shape shape = given_shape_;
  shape.micro_batches = count;
  absl::StatusOr<Programs> programs = Programs::Create(shape, program().mode);
  shape.contiguous = 0;
  if (!programs.ok()) programs = Programs::Create(shape, program().mode);
  FUSECOMM_RETURN_IF_ERROR(programs.status());
  FUSECOMM_RETURN_IF_ERROR(comm().Run(Call{.label = programs->training.schedule.Describe()}));
  programs_ = *std::move(programs);
  return absl::OkStatus();
}

absl::StatusOr<bool> Runner::SumTied(const Elements& gradient, bool produced) {
  constexpr std::string_view kContext = "between the first and the last stage";
  if (ends_ == nullptr) return Invalid("this rank does not share a tied weight with another");
  has_summed_tied_ = true;
  std::array<uint8_t, 3> any = {static_cast<uint8_t>(produced),
                                static_cast<uint8_t>(gradient.count > 0),
                                static_cast<uint8_t>(gradient.count == 0)};
  FUSECOMM_RETURN_IF_ERROR(
      WithContext(kContext, ends_->Run(Call{.collective = Collective::kAllReduce,
                                            .op = Op::kMax,
                                            .in = any.data(),
                                            .out = any.data(),
                                            .count = any.size(),
                                            .label = "the tied weight"})));
  const auto [is_produced, is_trained, is_frozen] = any;
  if (is_trained != 0 && is_frozen != 0)
    return Mismatch("the tied weight is frozen on one stage; freeze it on both or on neither");
  if (is_produced == 0 || is_frozen != 0) return false;
  const BufferLocation& location = exchange_.location();
  FUSECOMM_ASSIGN_OR_RETURN(const RequestPtr sum,
                            ends_->Start(Call{.collective = Collective::kAllReduce,
                                              .dtype = gradient.dtype,
                                              .in = gradient.data,
                                              .out = gradient.data,
                                              .count = gradient.count,
                                              .label = "tied weights"},
                                         {.location = location}));
  FUSECOMM_RETURN_IF_ERROR(WithContext(kContext, sum->Await(location.stream)));
  return true;
}

absl::StatusOr<double> Runner::Run(const Work& work, bool evaluation) {
  if (!tied_ && work.tied.count > 0)
    return Invalid(
        "there is a tied gradient, but the pipeline was created without the option tied");
  return Pass(*this, work, evaluation).Run();
}

}  // namespace fusecomm::pipeline
