// fusecomm._C: the C ABI for Python. Its headers give the contracts.
#include "python/src/handles.h"

NB_MODULE(_C, module) {
  using namespace fusecomm::python;
  nb::set_leak_warnings(false);  // Models often live until the interpreter has ended.
  module.def("version", fusecomm_version);
  BindBoundary(module);
  nb::class_<Comm> comm(module, "Comm");
  BindCollectives(module, comm);
  BindGroups(module, comm);
  BindRecovery(module, comm);
  BindInspection(module, comm);
  BindMemory(module);
  BindSync(module);
  BindPipeline(module);
  BindArithmetic(module);
}
