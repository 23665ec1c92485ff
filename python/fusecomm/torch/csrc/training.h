// What the training layer needs, and Python cannot do.
#pragma once

#include <pybind11/pybind11.h>

namespace fusecomm::pytorch {

void BindTraining(pybind11::module_& module);

}  // namespace fusecomm::pytorch
