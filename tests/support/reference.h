// What a reduction must give, worked out element by element from the documented rule.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "comm/core/dtype.h"

namespace fusecomm::test {

using Bytes = std::vector<std::byte>;

// Floats of mixed sizes, whose sum depends on the order; or, if `exact`, small whole ones, whose
// sum does not. Other types get any bits.
Bytes RandomElements(DType dtype, size_t count, uint64_t seed, bool exact = false);

// `hosts` has a letter for each input; those with one letter are reduced first.
Bytes ReferenceReduce(DType dtype, Op op, double scale, const std::vector<Bytes>& inputs,
                      const std::string& hosts);

// Bit for bit, except that any NaN equals any other. Returns the first element that differs, or -1.
int64_t FirstDifference(DType dtype, std::span<const std::byte> actual,
                        std::span<const std::byte> expected);

}  // namespace fusecomm::test
