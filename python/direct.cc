// The module fusecomm._direct. ctypes would take several times as long as a small all-reduce does.
#define Py_LIMITED_API 0x030b0000  // The buffer protocol is the same in 3.10.
#include <Python.h>

#include <optional>
#include <string_view>

#include "fusecomm.h"

namespace {

std::optional<fusecomm_dtype> DTypeOf(const Py_buffer& buffer) {
  const std::string_view format = buffer.format;
  if (format == "f") return FUSECOMM_FLOAT32;
  if (format == "d") return FUSECOMM_FLOAT64;
  if (format == "e") return FUSECOMM_FLOAT16;
  if (format == "i") return FUSECOMM_INT32;
  if (format == "l" && buffer.itemsize == sizeof(int64_t)) return FUSECOMM_INT64;
  return std::nullopt;
}

// (communicator's address, array, op). Returns the status, or None for an array that needs a closer
// look.
PyObject* AllReduce(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t /*count*/) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(arguments[1], &buffer,
                         PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE | PyBUF_FORMAT) != 0) {
    PyErr_Clear();
    return Py_NewRef(Py_None);
  }
  auto* const comm = static_cast<fusecomm_comm*>(PyLong_AsVoidPtr(arguments[0]));
  const auto op = static_cast<fusecomm_op>(PyLong_AsLong(arguments[2]));
  std::optional<fusecomm_status> status;
  if (const std::optional<fusecomm_dtype> dtype = DTypeOf(buffer)) {
    PyThreadState* const thread = PyEval_SaveThread();
    status = fusecomm_all_reduce(comm, buffer.buf, buffer.buf, buffer.len / buffer.itemsize, *dtype,
                                 op, nullptr, nullptr);
    PyEval_RestoreThread(thread);
  }
  PyBuffer_Release(&buffer);
  return status ? PyLong_FromLong(*status) : Py_NewRef(Py_None);
}

PyMethodDef functions[] = {
    {"all_reduce", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(AllReduce)),
     METH_FASTCALL},
    {}};  // NOLINT(modernize-avoid-c-arrays)
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_direct", nullptr, 0, functions};

}  // namespace

PyMODINIT_FUNC PyInit__direct() {
  return PyModuleDef_Init(&definition);
}  // NOLINT: Python names it.
