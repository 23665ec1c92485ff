// How an all-reduce of float32 crosses between hosts as 8-bit integers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "comm/core/numbers.h"

namespace fusecomm {

// So many elements share a scale.
inline constexpr size_t kBlockElements = 128;
inline constexpr size_t kStripeElements = 8 * kBlockElements;

// Each block is its scale, a float32, and then a byte for each element.
constexpr size_t QuantisedBytes(size_t count) {
  return count + CeilDiv(count, kBlockElements) * sizeof(float);
}

// Consecutive blocks of one tensor.
struct Stripe {
  size_t offset;  // In the call's elements.
  uint32_t count;
  int32_t owner;  // The host that sums it, if there are more than two.
  // What quantising has lost so far: of this host's partial, and on the owner of the sum. They lie
  // in memory that the host's ranks share. Null without error feedback.
  float* partial_residual;
  float* sum_residual;
};

}  // namespace fusecomm
