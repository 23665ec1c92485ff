// batch.h, and the part of grid.h that needs no communicator.
#include "python/src/handles.h"

namespace fusecomm::python {
namespace {

using Fields = nb::typed<nb::dict, nb::str, nb::any>;
enum class Axis : fusecomm_axis {};

Fields SolveBatch(const Fields& given) {
  const auto number = [&](const char* name) {
    const nb::object value = nb::steal(PyNumber_Index(given[name].ptr()));
    if (!value.is_valid()) throw nb::python_error();
    return Integer{value}.As<int64_t>(name);
  };
  const fusecomm_batch_question question{
      .struct_size = sizeof(question),
      .dp = number("dp"),
      .world_size = number("world_size"),
      .tp = number("tp"),
      .pp = number("pp"),
      .global_batch = number("global_batch"),
      .global_batch_tokens = number("global_batch_tokens"),
      .micro_batch = number("micro_batch"),
      .accumulation = number("accumulation"),
      .sequence_length = number("sequence_length"),
      .dataset_samples = number("dataset_samples"),
      .dataset_tokens = number("dataset_tokens"),
      .epochs = number("epochs"),
      .token_budget = number("token_budget"),
  };
  const auto answer = Get<fusecomm_batch_answer>(fusecomm_batch_solve, &question);
  nb::dict fields;
  fields["dp"] = answer.dp;
  fields["global_batch"] = answer.global_batch;
  fields["micro_batch"] = answer.micro_batch;
  fields["accumulation"] = answer.accumulation;
  fields["global_batch_tokens"] = answer.global_batch_tokens;
  fields["steps_per_epoch"] = answer.steps_per_epoch;
  fields["iterations_per_epoch"] = answer.iterations_per_epoch;
  fields["samples_left_per_epoch"] = answer.samples_left_per_epoch;
  fields["steps"] = answer.steps;
  fields["iterations"] = answer.iterations;
  fields["tokens_left"] = answer.tokens_left;
  fields["working"] = answer.working;
  return fields;
}

std::vector<int> GridRanks(Axis axis, const Integer& rank, const Integer& world_size,
                           const Integer& tp, const Integer& pp, const Integer& sharding,
                           const char* order) {
  const fusecomm_grid_options options{.struct_size = sizeof(options),
                                      .tp = tp.As<int>("tp"),
                                      .pp = pp.As<int>("pp"),
                                      .sharding = sharding.As<int>("sharding"),
                                      .order = order};
  const auto list = [&](std::vector<int>& ranks) {
    return Get<size_t>(fusecomm_grid_ranks, &options, world_size.As<int>("world_size"),
                       rank.As<int>("rank"), static_cast<fusecomm_axis>(axis), ranks.data(),
                       ranks.size());
  };
  std::vector<int> ranks;
  ranks.resize(list(ranks));
  list(ranks);
  return ranks;
}

}  // namespace

void BindArithmetic(nb::module_& module) {
  nb::enum_<Axis>(module, "Axis")
      .value("TP", Axis{FUSECOMM_AXIS_TP})
      .value("DP", Axis{FUSECOMM_AXIS_DP})
      .value("PP", Axis{FUSECOMM_AXIS_PP})
      .value("SHARDING", Axis{FUSECOMM_AXIS_SHARDING})
      .value("REPLICA", Axis{FUSECOMM_AXIS_REPLICA});
  module.def("solve_batch", SolveBatch, "question"_a);
  module.def("grid_ranks", GridRanks, "axis"_a, "rank"_a, "world_size"_a, "tp"_a, "pp"_a,
             "sharding"_a, "order"_a);
}

}  // namespace fusecomm::python
