// The arguments of the kernels. They travel as launch parameters, so a launch needs no upload.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "comm/core/dtype.h"

namespace fusecomm::cuda {

inline constexpr unsigned kThreads = 256;
// A thread moves this many vectors, so that several loads are in flight.
inline constexpr unsigned kVectorsAThread = 4;
inline constexpr size_t kVectorBytes = 16;

// For floats, only one of the two differs from 1.
struct Scaling {
  double multiplier = 1;
  int divisor = 1;

  constexpr bool none() const { return multiplier == 1 && divisor == 1; }
};

struct TableEntry {
  const std::byte* from;  // Null: zeros.
  std::byte* to;
  size_t count;
  size_t first_block;
};

struct TableHead {
  DType from;
  DType to;
  Scaling scaling;
  bool add;
  unsigned entries;
};

template <size_t kEntries>
struct Table {
  TableHead head;
  std::array<TableEntry, kEntries> entries;
};
// Parameters are limited to 32 KiB, and those of up to 4 KiB launch faster.
using ShortTable = Table<120>;
using LongTable = Table<1000>;

// Source `own_index` is `own`; each other lies at its index times `stride` in `cells`.
struct ReduceParams {
  DType dtype;
  Op op;
  Scaling scaling;
  int sources;
  int own_index;
  const std::byte* own;
  const std::byte* cells;
  size_t stride;
  std::byte* out;
  size_t count;
};

// The guard kernel ends an operation. Its words lie in the host's memory.
struct GuardHead {
  const uint32_t* opened;  // It waits until this or `failed` is set. Null: it does not wait.
  const uint32_t* failed;  // It then fills the outputs with NaN if this is set, or null.
  uint32_t* count;         // It ends by adding one to this, unless that is null.
  unsigned outputs;
};

struct Bytes {
  std::byte* data;
  size_t size;
};

template <size_t kOutputs>
struct GuardParams {
  GuardHead head;
  std::array<Bytes, kOutputs> outputs;
};
using ShortGuard = GuardParams<8>;
using LongGuard = GuardParams<1000>;

// Where one thread is in its grid.
struct Place {
  size_t block;
  size_t blocks;
  unsigned thread;
};

}  // namespace fusecomm::cuda
