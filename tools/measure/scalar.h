// One element at a time, in plain arithmetic that shares nothing with the kernels which it checks.
#pragma once

#include <cstddef>

#include "comm/core/dtype.h"

namespace fusecomm::tools {

// For real numbers. Floats round to nearest even, and integers wrap. An 8-bit float, which is only
// ever moved, counts as a byte.
void StoreScalar(DType dtype, double value, std::byte* element);
double LoadScalar(DType dtype, const std::byte* element);
// What storing and loading gives.
double RoundScalar(DType dtype, double value);

// The gap between 1 and the next number; 0 for integers.
double Epsilon(DType dtype);

}  // namespace fusecomm::tools
