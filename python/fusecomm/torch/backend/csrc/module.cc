// The Python module.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.h"
#include "excuses.h"
#include "gradients.h"
#include "tensors.h"

PYBIND11_MODULE(fusecomm_backend, module) {
  using fusecomm::pytorch::Backend;
  using fusecomm::pytorch::Excuses;
  using fusecomm::pytorch::GroupOptions;
  static constexpr const char* kCapsule = "fusecomm_comm";  // As fusecomm._C names it.
  pybind11::class_<GroupOptions, c10d::Backend::Options, c10::intrusive_ptr<GroupOptions>>(
      module, "Options")
      .def(pybind11::init<fusecomm_sharp, bool>())
      .def_readonly("sharp_mode", &GroupOptions::sharp)
      .def_readonly("is_reproducible", &GroupOptions::reproducible)
      .def("__deepcopy__", [](const GroupOptions& options, const pybind11::dict& /*memo*/) {
        return c10::make_intrusive<GroupOptions>(options);
      });
  pybind11::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(pybind11::init([](std::string name, const pybind11::capsule& comm, int rank, int size,
                             std::chrono::milliseconds timeout, bool reproducible, bool has_gpu) {
        return c10::make_intrusive<Backend>(std::move(name), comm.get_pointer<fusecomm_comm>(),
                                            rank, size, timeout, reproducible, has_gpu);
      }))
      .def_property_readonly(
          "communicator",
          [](const Backend& backend) { return pybind11::capsule(backend.Comm(), kCapsule); })
      .def("reconnect",
           [](Backend& backend, c10d::ProcessGroup& group, const pybind11::capsule& comm) {
             backend.Reconnect(group, comm.get_pointer<fusecomm_comm>());
           })
      // PyTorch's Python code expects these of a backend, but binds them only for its own.
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def("_set_default_timeout", &Backend::setTimeout)
      .def("perform_nocolor_split",
           [](const Backend& /*backend*/, const pybind11::object& /*device*/) {})
      .def("_is_initialized", [](const Backend& /*backend*/) { return true; });
  module.def("fix_patience", Backend::FixPatience);
  module.def(
      "excuse",
      [](bool reductions, bool is_outside) {
        Excuses::for_reductions = reductions;
        Excuses::is_outside = is_outside;
        Excuses::were_used = false;
      },
      pybind11::arg("reductions"), pybind11::arg("is_outside"));
  module.def("has_excused", [] { return Excuses::were_used.load(); });
  fusecomm::pytorch::BindGradients(module);
  fusecomm::pytorch::BindTensors(module);
}
