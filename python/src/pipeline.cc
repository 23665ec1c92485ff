// pipeline.h: the runner, with sizes that each step finds for itself.
#include "python/src/handles.h"

namespace fusecomm::python {
namespace {

enum class Schedule : fusecomm_schedule {};

struct Runner {
  nb::object comm;  // It must end last.
  Handle<fusecomm_pipeline, fusecomm_pipeline_destroy> handle;
};

// Valid during its callback.
struct Turn {
  fusecomm_turn* turn;
  std::string* description;
};

using Pass = nb::typed<nb::callable, void(Turn)>;
using End = nb::typed<nb::callable, void()>;

// The callbacks of one run. An exception waits here, since none may cross the C ABI.
struct Stage {
  template <typename Body>
  int Guarded(const char*& error, Body body) {
    const nb::gil_scoped_acquire gil;
    try {
      body();
      return 0;
    } catch (const nb::python_error& raised) {
      failure = std::current_exception();
      reason = nb::str("{}: {}").format(raised.type().attr("__name__"), raised.value()).c_str();
      reason.resize(std::min(reason.find('\n'), reason.size()));
      error = reason.c_str();
      return 1;
    }
  }

  template <Pass Stage::* kPass>
  static int Run(void* context, fusecomm_turn* turn) {
    Stage& stage = *static_cast<Stage*>(context);
    return stage.Guarded(turn->error, [&] { (stage.*kPass)(Turn{turn, &stage.description}); });
  }

  static int EndBackward(void* context, const char** error) {
    Stage& stage = *static_cast<Stage*>(context);
    return stage.Guarded(*error, [&] { stage.end_of_backward(); });
  }

  double RunOn(const Runner& runner, decltype(fusecomm_pipeline_train)* run,
               const std::vector<Sync*>& given) {
    std::vector<fusecomm_sync*> syncs(given.size());
    std::ranges::transform(given, syncs.begin(), [](const Sync* each) {
      return each != nullptr ? each->handle.get() : nullptr;
    });
    const fusecomm_pipeline_work work{.struct_size = sizeof(work),
                                      .context = this,
                                      .forward = Run<&Stage::forward>,
                                      .backward = Run<&Stage::backward>,
                                      .syncs = syncs.empty() ? nullptr : syncs.data(),
                                      .backward_weights = Run<&Stage::backward_weights>,
                                      .end_of_backward = EndBackward};
    double loss = 0;
    const fusecomm_status status = WithoutGil(run, runner.handle.get(), &work, &loss);
    if (failure) std::rethrow_exception(failure);
    Check(status);
    return loss;
  }

  Pass forward;
  Pass backward;
  Pass backward_weights;
  End end_of_backward;
  std::string description;
  std::exception_ptr failure;
  std::string reason;
};

void Create(Runner* self, const Comm& comm, Schedule schedule, const Integer& micro_batches,
            int chunks, const Integer& contiguous, bool tied, bool overlap, bool batch,
            Stream stream) {
  fusecomm_pipeline_options options{.struct_size = sizeof(options),
                                    .schedule = static_cast<fusecomm_schedule>(schedule),
                                    .micro_batches = micro_batches.As<int>("micro_batches"),
                                    .chunks = chunks,
                                    .contiguous = contiguous.As<int>("contiguous"),
                                    .tied = tied ? 1 : 0,
                                    .no_overlap = overlap ? 0 : 1,
                                    .batch = batch ? 1 : 0,
                                    .dynamic_sizes = 1};
  Locate(options, stream);
  auto* const made = Get<fusecomm_pipeline*>(fusecomm_pipeline_create, comm.get(), &options);
  new (self) Runner{nb::find(comm), decltype(self->handle)(made)};
}

std::vector<int> PartsOf(Schedule schedule, const Integer& stage, const Integer& stages,
                         const Integer& chunks) {
  const fusecomm_pipeline_options options{.struct_size = sizeof(options),
                                          .schedule = static_cast<fusecomm_schedule>(schedule),
                                          .stages = stages.As<int>("stages"),
                                          .chunks = chunks.As<int>("chunks")};
  const int rank = stage.As<int>("stage");
  std::vector<fusecomm_action> actions(
      Get<size_t>(fusecomm_schedule_actions, &options, rank, nullptr, 0));
  Get<size_t>(fusecomm_schedule_actions, &options, rank, actions.data(), actions.size());
  std::vector<int> parts;
  for (const fusecomm_action& action : actions) {
    if (action.phase == FUSECOMM_PHASE_FORWARD) parts.push_back(action.part);
  }
  return parts;
}

void BindTurn(nb::module_& module) {
  nb::class_<Turn>(module, "Turn")
      .def_prop_ro("micro_batch", [](const Turn& self) { return self.turn->micro_batch; })
      .def_prop_ro("chunk", [](const Turn& self) { return self.turn->chunk; })
      .def_prop_ro("part", [](const Turn& self) { return self.turn->part; })
      .def(
          "input",
          [](const Turn& self) {
            return std::pair(
                AddressOf(self.turn->input),
                nb::bytes(self.turn->input_description, self.turn->input_description_bytes));
          },
          "Its address and its description.")
      .def(
          "output",
          [](const Turn& self, size_t size, std::string description) {
            Call(fusecomm_turn_allocate, self.turn, size);
            *self.description = std::move(description);
            self.turn->output_description = self.description->data();
            self.turn->output_description_bytes = self.description->size();
            return AddressOf(self.turn->output);
          },
          "size"_a, "description"_a, "Allocates it, and returns its address.")
      .def(
          "set_loss",
          [](const Turn& self, double loss, double weight) {
            self.turn->loss = loss;
            self.turn->loss_weight = weight;
          },
          "loss"_a, "weight"_a);
}

}  // namespace

void BindPipeline(nb::module_& module) {
  nb::enum_<Schedule>(module, "Schedule")
      .value("ONE_F_ONE_B", Schedule{FUSECOMM_SCHEDULE_1F1B})
      .value("AFAB", Schedule{FUSECOMM_SCHEDULE_ALL_FORWARD_ALL_BACKWARD})
      .value("ZB_H1", Schedule{FUSECOMM_SCHEDULE_ZB_H1})
      .value("ZB_V", Schedule{FUSECOMM_SCHEDULE_ZB_V});
  BindTurn(module);
  nb::class_<Runner>(module, "Runner")
      .def("__init__", Create, "comm"_a, "schedule"_a, nb::kw_only(), "micro_batches"_a, "chunks"_a,
           "contiguous"_a, "tied"_a, "overlap"_a, "batch"_a, "stream"_a.none())
      .def(
          "set_micro_batches",
          [](const Runner& self, int count) {
            Call(fusecomm_pipeline_set_micro_batches, self.handle.get(), count);
          },
          "count"_a)
      .def(
          "train",
          [](const Runner& self, Pass forward, Pass backward, Pass backward_weights, End end,
             const std::vector<std::optional<Sync*>>& given) {
            std::vector<Sync*> syncs;
            for (const std::optional<Sync*>& sync : given) syncs.push_back(sync.value_or(nullptr));
            return Stage{std::move(forward), std::move(backward), std::move(backward_weights),
                         std::move(end)}
                .RunOn(self, fusecomm_pipeline_train, syncs);
          },
          "forward"_a, "backward"_a, "backward_weights"_a, "end_of_backward"_a, "syncs"_a,
          "`syncs` has an item for each chunk, or is empty.")
      .def(
          "evaluate",
          [](const Runner& self, Pass forward) {
            return Stage{std::move(forward)}.RunOn(self, fusecomm_pipeline_evaluate, {});
          },
          "forward"_a)
      .def(
          "sum_tied",
          [](const Runner& self, Address gradient, size_t count, DType dtype, bool own) {
            int produced = own ? 1 : 0;
            Call(fusecomm_pipeline_sum_tied, self.handle.get(), PointerOf(gradient), count,
                 static_cast<fusecomm_dtype>(dtype), &produced);
            return produced != 0;
          },
          "gradient"_a, "count"_a, "dtype"_a, "produced"_a);
  module.def("parts_of", PartsOf, "schedule"_a, "stage"_a, "stages"_a, "chunks"_a);
  module.def(
      "relay_loss",
      [](const Comm& comm, double loss, bool evaluation) {
        Call(fusecomm_relay_loss, comm.get(), &loss, evaluation ? 1 : 0, nullptr);
        return loss;
      },
      "comm"_a, "loss"_a, "evaluation"_a);
}

}  // namespace fusecomm::python
