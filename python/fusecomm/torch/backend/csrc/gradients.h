// What DataParallel asks of every parameter in every step. From Python, each of these would take a
// dozen calls of PyTorch.
#pragma once

#include <pybind11/pybind11.h>

namespace fusecomm::pytorch {

void BindGradients(pybind11::module_& module);

}  // namespace fusecomm::pytorch
