#include "pipeline/runner.h"

#include <cmath>
#include <list>
#include <map>

#include "comm/groups/groups.h"
#include "comm/monitor/tracer.h"
#include "pipeline/checker.h"

namespace fusecomm::pipeline {

// One run through the schedule.
class Runner::Pass {
 public:
  Pass(Runner& runner, const Work& work, bool evaluation)
      : runner_(runner),
        comm_(runner.comm()),
        work_(work),
        evaluation_(evaluation),
        program_(evaluation ? runner.evaluation_ : runner.training_),
        schedule_(program_.schedule) {}

  absl::StatusOr<double> Run() {
    absl::Status status = Execute();
    if (!status.ok()) {
      runner_.exchange_.Abort(status.message());
      if (runner_.ends_ != nullptr) runner_.ends_->Abort(status.message());
    }
    // No buffer may go before its transfer has let go of it.
    for (const auto& [index, output] : outputs_) status.Update(WaitAll({&output.request, 1}));
    for (const StepOutput& output : sending_) status.Update(output.request->Wait());
    status.Update(WaitAll({&loss_request_, 1}));
    FUSECOMM_RETURN_IF_ERROR(status);
    return evaluation_ || comm_.rank() == 0 || is_last() ? loss_ : NAN;
  }

 private:
  // A step's output, on its way or waiting to be used.
  struct StepOutput {
    BufferPool::Buffer buffer;
    RequestPtr request;
    Receipt receipt{};
  };

  bool is_last() const { return comm_.rank() == comm_.size() - 1; }
  GradientSync* SyncOf(size_t chunk) const {
    return evaluation_ || chunk >= work_.syncs.size() ? nullptr : work_.syncs[chunk];
  }

  absl::Status Execute() {
    for (size_t chunk = 0; chunk < work_.syncs.size(); ++chunk) {
      if (SyncOf(chunk) != nullptr)
        FUSECOMM_RETURN_IF_ERROR(SyncOf(chunk)->SetMicroBatches(schedule_.shape().micro_batches));
    }
    if (!is_last()) FUSECOMM_RETURN_IF_ERROR(StartLossRelay());
    const RankProgram& own = program_.ranks[comm_.rank()];
    auto posting = own.postings.begin();
    for (size_t i = 0; i <= own.steps.size(); ++i) {
      for (; posting != own.postings.end() && posting->before == i; ++posting)
        FUSECOMM_RETURN_IF_ERROR(Post(posting->ops));
      if (i < own.steps.size()) FUSECOMM_RETURN_IF_ERROR(Compute(own.steps[i]));
    }
    for (size_t chunk = 0; chunk < work_.syncs.size(); ++chunk) {
      if (SyncOf(chunk) != nullptr) FUSECOMM_RETURN_IF_ERROR(SyncOf(chunk)->Finish());
    }
    return evaluation_ || runner_.ends_ == nullptr ? absl::OkStatus() : SumTied();
  }

  absl::Status StartLossRelay() {
    FUSECOMM_ASSIGN_OR_RETURN(loss_request_, RelayLoss(comm_, &loss_, evaluation_));
    return absl::OkStatus();
  }

  // A gradient is as large as the activation that it belongs to.
  absl::StatusOr<StepOutput*> NewOutput(const Step& producer) {
    const size_t bytes =
        work_.output_bytes(producer.micro_batch, producer.part - (producer.forward ? 0 : 1));
    sending_.remove_if([](const StepOutput& sent) {
      return sent.request->finished() && sent.request->status().ok();
    });
    StepOutput& output = outputs_[schedule_.IndexOf(producer)];
    FUSECOMM_ASSIGN_OR_RETURN(output.buffer, runner_.pool_.Take(bytes));
    output.receipt.bytes = bytes;
    return &output;
  }

  absl::Status Post(const std::vector<P2pOp>& ops) {
    std::vector<Transfer> transfers;
    for (const auto& [producer, is_send] : ops) {
      if (!is_send) FUSECOMM_RETURN_IF_ERROR(NewOutput(producer).status());
      StepOutput& output = outputs_[schedule_.IndexOf(producer)];
      const std::span<std::byte> bytes = output.buffer.bytes();
      transfers.push_back({static_cast<Direction>((producer.forward ? 0 : 2) + (is_send ? 0 : 1)),
                           bytes.data(), bytes.size(), is_send ? nullptr : &output.receipt});
    }
    std::vector<RequestPtr> requests(ops.size());
    const absl::Status status = runner_.exchange_.Post(transfers, requests);
    for (size_t i = 0; i < ops.size(); ++i) {
      const size_t index = schedule_.IndexOf(ops[i].producer);
      outputs_[index].request = requests[i];
      if (ops[i].is_send && requests[i] != nullptr)
        sending_.push_back(std::move(outputs_.extract(index).mapped()));
    }
    return status;
  }

  absl::StatusOr<std::span<const std::byte>> AwaitInput(const Step& source) {
    const StepOutput& output = outputs_[schedule_.IndexOf(source)];
    if (output.request != nullptr)
      FUSECOMM_RETURN_IF_ERROR(output.request->Await(runner_.exchange_.location().stream));
    if (output.receipt.bytes == output.buffer.bytes().size()) return output.buffer.bytes();
    return Mismatch("ranks disagree on the size of micro-batch ", source.micro_batch, ": rank ",
                    schedule_.RankOf(source), " has ", output.receipt.bytes, " bytes; rank ",
                    comm_.rank(), " has ", output.buffer.bytes().size());
  }

  absl::Status Compute(const Step& step) {
    Turn turn{step};
    const std::optional<Step> source = schedule_.SourceOf(step);
    const std::optional<Step> forward_source =
        schedule_.SourceOf({true, step.micro_batch, step.part});
    if (source) {
      FUSECOMM_ASSIGN_OR_RETURN(turn.input, AwaitInput(*source));
    }
    if (forward_source)
      turn.forward_input = outputs_[schedule_.IndexOf(*forward_source)].buffer.bytes();
    if (schedule_.TargetOf(step)) {
      FUSECOMM_ASSIGN_OR_RETURN(const StepOutput* const output, NewOutput(step));
      turn.output = output->buffer.bytes();
    }

    const Time start = Now();
    FUSECOMM_RETURN_IF_ERROR(work_.compute(turn));
    if (Tracer* const tracer = comm_.settings().tracer) {
      tracer->Record("pipeline",
                     absl::StrCat(step.forward ? "forward " : "backward ", step.micro_batch,
                                  ", chunk ", schedule_.ChunkOf(step)),
                     start, turn.output.size());
    }

    for (const std::optional<Step>& used : {source, forward_source}) {
      if (used && (evaluation_ || !step.forward)) outputs_.erase(schedule_.IndexOf(*used));
    }
    if (step.forward) return step.part == schedule_.parts() - 1 ? AddLoss(turn) : absl::OkStatus();
    GradientSync* const sync = SyncOf(schedule_.ChunkOf(step));
    if (sync == nullptr) return absl::OkStatus();
    return IsLastMicroBatch(step) ? sync->Flush() : sync->NextMicroBatch();
  }

  bool IsLastMicroBatch(const Step& step) const {
    return step.micro_batch == schedule_.shape().micro_batches - 1;
  }

  absl::Status AddLoss(const Turn& turn) {
    loss_ += turn.loss;
    if (!IsLastMicroBatch(turn.step)) return absl::OkStatus();
    loss_ /= schedule_.shape().micro_batches;
    return StartLossRelay();
  }

  absl::Status SumTied() const {
    const Elements& tied = work_.tied;
    const BufferLocation& location = runner_.exchange_.location();
    FUSECOMM_ASSIGN_OR_RETURN(const RequestPtr sum,
                              runner_.ends_->Start(Call{.collective = Collective::kAllReduce,
                                                        .dtype = tied.dtype,
                                                        .in = tied.data,
                                                        .out = tied.data,
                                                        .count = tied.count,
                                                        .label = "tied weights"},
                                                   {.location = location}));
    return WithContext("between the first and the last stage", sum->Await(location.stream));
  }

  Runner& runner_;
  Communicator& comm_;
  const Work& work_;
  const bool evaluation_;
  const Program& program_;
  const Schedule& schedule_;
  std::map<size_t, StepOutput> outputs_;  // By the index of the producer.
  std::list<StepOutput> sending_;
  double loss_ = 0;
  RequestPtr loss_request_;
};

absl::StatusOr<Runner> Runner::Create(const std::shared_ptr<Communicator>& comm, const Shape& shape,
                                      ExchangeOptions options, bool tied) {
  if (shape.stages != comm->size())
    return Invalid("there are ", shape.stages, " stages, but the communicator has ", comm->size(),
                   " ranks");
  options.mode.on_streams = comm->BackendFor(options.location.memory).traits.on_stream;
  Shape forward_only = shape;
  forward_only.order = Order::kForwardOnly;
  FUSECOMM_ASSIGN_OR_RETURN(Program training, Program::Create(shape, options.mode));
  FUSECOMM_ASSIGN_OR_RETURN(Program evaluation, Program::Create(forward_only, options.mode));
  FUSECOMM_RETURN_IF_ERROR(Check(training));
  FUSECOMM_RETURN_IF_ERROR(Check(evaluation));
  const std::string label = absl::StrCat(training.schedule.Describe(), tied ? ", tied" : "");
  FUSECOMM_RETURN_IF_ERROR(comm->Run(Call{.label = label}));

  options.wraps = shape.chunks > 1;
  FUSECOMM_ASSIGN_OR_RETURN(Exchange exchange, Exchange::Create(comm, std::move(options)));
  Runner runner(std::move(training), std::move(evaluation), std::move(exchange));
  runner.tied_ = tied;
  const std::array ends = {0, comm->size() - 1};
  if (tied && comm->size() > 1 && (comm->rank() == ends[0] || comm->rank() == ends[1])) {
    FUSECOMM_ASSIGN_OR_RETURN(runner.ends_, CreateGroup(*comm, ends, GroupSettings(*comm)));
  }
  return runner;
}

absl::StatusOr<double> Runner::Run(const Work& work, bool evaluation) {
  if (!tied_ && work.tied.count > 0)
    return Invalid(
        "there is a tied gradient, but the pipeline was created without the option tied");
  return Pass(*this, work, evaluation).Run();
}

}  // namespace fusecomm::pipeline
