#include "python/src/boundary.h"

#include <cstring>
#include <utility>

namespace fusecomm::python {
namespace {

// The GIL guards both. They are never freed, since they would outlive the interpreter.
nb::handle error_type;
thread_local nb::python_error* interruption = nullptr;

// For a wait whose caller is not this module, such as PyTorch's backend.
int RaiseInterruption(void* /*context*/) {
  const std::unique_ptr<nb::python_error> error(std::exchange(interruption, nullptr));
  if (error == nullptr) return 0;
  error->restore();
  return -1;
}

int RunSignalHandlers(void* /*context*/) {
  if (!nb::is_alive()) return 0;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return 0;
  delete std::exchange(interruption, new nb::python_error);
  Py_AddPendingCall(RaiseInterruption, nullptr);
  return 1;
}

}  // namespace

nb::str TextOf(const char* text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text, static_cast<Py_ssize_t>(std::strlen(text)), "replace"));
}

void Check(fusecomm_status status) {
  if (RaiseInterruption(nullptr) != 0) throw nb::python_error();
  if (status == FUSECOMM_OK) return;
  const nb::object error = error_type(TextOf(fusecomm_last_error()), fusecomm_status_name(status));
  PyErr_SetObject(error_type.ptr(), error.ptr());
  throw nb::python_error();
}

void BindBoundary(nb::module_& module) {
  module.def(
      "set_error_type", [](nb::type_object type) { error_type = type.release(); }, "type"_a,
      "Failures raise `type(message, status)`.");
  fusecomm_set_interrupt_check(RunSignalHandlers, nullptr);
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function([] { fusecomm_set_interrupt_check(nullptr, nullptr); }));

  nb::enum_<DType>(module, "DType", nb::is_arithmetic())
      .value("FLOAT32", DType{FUSECOMM_FLOAT32})
      .value("FLOAT64", DType{FUSECOMM_FLOAT64})
      .value("FLOAT16", DType{FUSECOMM_FLOAT16})
      .value("BFLOAT16", DType{FUSECOMM_BFLOAT16})
      .value("INT8", DType{FUSECOMM_INT8})
      .value("UINT8", DType{FUSECOMM_UINT8})
      .value("INT16", DType{FUSECOMM_INT16})
      .value("INT32", DType{FUSECOMM_INT32})
      .value("INT64", DType{FUSECOMM_INT64})
      .value("BOOL", DType{FUSECOMM_BOOL})
      .value("UINT16", DType{FUSECOMM_UINT16})
      .value("UINT32", DType{FUSECOMM_UINT32})
      .value("UINT64", DType{FUSECOMM_UINT64})
      .value("COMPLEX64", DType{FUSECOMM_COMPLEX64})
      .value("COMPLEX128", DType{FUSECOMM_COMPLEX128});
  nb::enum_<Op>(module, "Op")
      .value("SUM", Op{FUSECOMM_SUM})
      .value("AVG", Op{FUSECOMM_AVG})
      .value("MIN", Op{FUSECOMM_MIN})
      .value("MAX", Op{FUSECOMM_MAX})
      .value("PROD", Op{FUSECOMM_PROD})
      .value("BAND", Op{FUSECOMM_BAND})
      .value("BOR", Op{FUSECOMM_BOR})
      .value("BXOR", Op{FUSECOMM_BXOR});
}

}  // namespace fusecomm::python
