// Tensors over the library's memory, and its requests in the profiler.
#pragma once

#include <pybind11/pybind11.h>

namespace fusecomm::pytorch {

void BindTensors(pybind11::module_& module);

}  // namespace fusecomm::pytorch
