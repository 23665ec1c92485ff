// inspect.h, and where a communicator's ranks are.
#include <array>

#include "python/src/handles.h"

namespace fusecomm::python {
namespace {

using Fields = nb::typed<nb::dict, nb::str, nb::any>;

fusecomm_comm_info InfoOf(const Comm& comm) {
  return Get<fusecomm_comm_info>(fusecomm_comm_get_info, comm.get());
}

Fields CountersOf(const Comm& comm) {
  const auto counters = Get<fusecomm_counters>(fusecomm_comm_get_counters, comm.get());
  nb::dict fields;
  fields["collectives"] = counters.collectives;
  fields["collective_bytes"] = counters.collective_bytes;
  fields["messages"] = counters.messages;
  fields["message_bytes"] = counters.message_bytes;
  fields["fused_collectives"] = counters.fused_collectives;
  fields["fused_tensors"] = counters.fused_tensors;
  fields["fusion_ratio"] = counters.fusion_ratio;
  fields["slowest_rank_seconds"] = counters.slowest_rank_seconds;
  fields["slowest_rank"] = counters.slowest_rank;
  fields["network_bytes"] = counters.network_bytes;
  return fields;
}

std::optional<bool> IfKnown(fusecomm_evidence evidence) {
  return evidence == FUSECOMM_UNKNOWN ? std::nullopt : std::optional(evidence == FUSECOMM_YES);
}

Fields SharpStatusOf(const Comm& comm) {
  const auto status = Get<fusecomm_sharp_status>(fusecomm_comm_get_sharp, comm.get());
  nb::dict fields;
  fields["requested"] = std::array<const char*, 3>{"off", "auto", "require"}.at(status.requested -
                                                                                FUSECOMM_SHARP_OFF);
  fields["active"] = IfKnown(status.active);
  fields["nvls"] = IfKnown(status.nvls);
  fields["in_switch"] = status.in_switch;
  fields["fallbacks"] = status.fallbacks;
  fields["reason"] = TextOf(status.reason);
  fields["reduce_scatter"] = IfKnown(status.reduce_scatter);
  fields["all_gather"] = IfKnown(status.all_gather);
  fields["smallest_bytes"] = status.smallest_bytes;
  fields["largest_bytes"] = status.largest_bytes;
  return fields;
}

}  // namespace

void BindInspection(nb::module_& module, nb::class_<Comm>& comm) {
  comm.def_prop_ro("hosts", [](const Comm& self) { return InfoOf(self).hosts; })
      .def_prop_ro("host", [](const Comm& self) { return InfoOf(self).host; })
      .def_prop_ro("local_rank", [](const Comm& self) { return InfoOf(self).local_rank; })
      .def("last_calls",
           [](const Comm& self) {
             return TextOf(Get<const char*>(fusecomm_comm_last_calls, self.get()));
           })
      .def("counters", CountersOf)
      .def("sharp_status", SharpStatusOf);
  module.def("offer_profiler", fusecomm_offer_profiler);
  module.def(
      "gpu_check", [](int gpu) { return AddressOf(Get<const float*>(fusecomm_gpu_check, gpu)); },
      "gpu"_a, "Raises a failure with work on that GPU. Returns the address of its flag, or 0.");
}

}  // namespace fusecomm::python
