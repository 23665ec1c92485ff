// One rank's arguments to a collective.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <string>
#include <string_view>

#include "comm/core/dtype.h"
#include "comm/core/non_finite.h"
#include "comm/core/stripe.h"
#include "comm/os/status.h"

namespace fusecomm {

enum class Collective : uint8_t {
  kAllReduce,
  kReduceScatter,
  kReduce,
  kAllGather,
  kBroadcast,
  kGather,
  kScatter,
  kAllToAll,
  kUnevenAllToAll,
  kUnevenGather,
  kUnevenScatter,
  kBarrier,
  kAlloc,  // A barrier that also compares `count`.
};

std::string_view Name(Collective collective);

constexpr bool Reduces(Collective collective) { return collective <= Collective::kReduce; }
constexpr bool IsRooted(Collective collective) {
  return collective == Collective::kReduce ||
         (collective >= Collective::kBroadcast && collective <= Collective::kScatter);
}
// Only a part's sender and its receiver know its length. These all run as an uneven all-to-all, in
// which most parts may be empty.
constexpr bool HasPairwiseCounts(Collective collective) {
  return collective >= Collective::kUnevenAllToAll && collective <= Collective::kUnevenScatter;
}
constexpr bool MovesData(Collective collective) { return collective < Collective::kBarrier; }

struct Call {
  Collective collective = Collective::kBarrier;
  DType dtype = DType::kUint8;
  Op op = Op::kSum;
  int root = 0;
  const void* in = nullptr;
  void* out = nullptr;
  // Elements in the buffer; where a buffer has a part for each rank, elements in one part.
  size_t count = 0;
  // Replaces `count` when parts are uneven. With pairwise counts, what this rank sends.
  std::span<const size_t> counts;
  // With pairwise counts, what this rank receives.
  std::span<const size_t> recv_counts;
  // The element at which each rank's uneven part starts. Null if they lie end to end.
  const size_t* in_displacements = nullptr;
  const size_t* out_displacements = nullptr;
  double scale = 1;
  std::string_view label;
  NonFiniteWatcher* watcher = nullptr;  // For a sum of floats.
  // An all-reduce of float32 across hosts quantises these, and leaves other elements alone. Both
  // buffers must be at the same place of one allocation on all ranks.
  std::span<const Stripe> stripes;
  // A call on device memory, whose signature ranks compare in place of this one's.
  const Call* stands_for = nullptr;

  const std::byte* in_bytes() const { return static_cast<const std::byte*>(in); }
  std::byte* out_bytes() const { return static_cast<std::byte*>(out); }
  size_t bytes() const { return count * ElementBytes(dtype); }
  // `count`, or the sum of `counts`.
  size_t total_count() const { return std::accumulate(counts.begin(), counts.end(), count); }
};

// Whether `op` and `scale` apply to `dtype`.
absl::Status ValidateReduction(DType dtype, Op op, double scale);

// Refuses the types that only the host's own collectives reduce.
absl::Status RequireArithmetic(DType dtype, std::string_view where);

// Whether `count` elements of `dtype` can lie at `data`. `role` names the buffer.
absl::Status ValidateBuffer(std::string_view role, const void* data, size_t count, DType dtype);

// Everything that `rank` of `size` can check alone.
absl::Status Validate(const Call& call, int rank, int size);

// "all_reduce (call 7, "loss")", where `sequence` counts a communicator's collectives from 1.
std::string Describe(const Call& call, uint64_t sequence);

}  // namespace fusecomm
