// Between float32 and blocks of 8-bit integers. All vector units give the same bits.
#pragma once

#include <cstddef>

#include "comm/core/stripe.h"

namespace fusecomm::kernels {

// Writes QuantisedBytes(count). Infinities and NaNs stay what they are, and zeros stay zeros in a
// block that has nothing else.
//
// Unless it is null, `residual` is added first, and replaced by what is lost this time. Of each
// residual, at most an eighth of the block's largest value is added and the rest dropped, so that
// one huge step does not spoil the next ones.
void Quantise(const float* values, size_t count, float* residual, std::byte* blocks);

void Dequantise(const std::byte* blocks, size_t count, float* values);

}  // namespace fusecomm::kernels
