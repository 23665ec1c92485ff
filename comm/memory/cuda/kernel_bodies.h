// What one thread of each kernel does. Threads never meet, so this also runs on the host, in tests.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <vector_types.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "comm/core/integer_average.h"
#include "comm/memory/cuda/kernel_params.h"

#ifdef __CUDACC__
#define FUSECOMM_ON_DEVICE __device__ __forceinline__
#else
#define FUSECOMM_ON_DEVICE inline
#endif

namespace fusecomm::cuda {

// The type in which elements stored as T are combined.
template <typename T>
using Wide = std::conditional_t<std::is_class_v<T>, float, T>;

template <typename Visit>
FUSECOMM_ON_DEVICE void WithType(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kFloat32:
      return visit(float{});
    case DType::kFloat64:
      return visit(double{});
    case DType::kFloat16:
      return visit(__half{});
    case DType::kBFloat16:
      return visit(__nv_bfloat16{});
    case DType::kInt8:
      return visit(int8_t{});
    case DType::kInt16:
      return visit(int16_t{});
    case DType::kInt32:
      return visit(int32_t{});
    case DType::kInt64:
      return visit(int64_t{});
    default:
      return visit(uint8_t{});
  }
}

template <typename T>
FUSECOMM_ON_DEVICE T Combine(Op op, T a, T b) {
  if (op == Op::kMin || op == Op::kMax) {
    if (a != a) return a;  // NOLINT(misc-redundant-expression): a NaN, which must survive.
    return (op == Op::kMin ? a <= b : a >= b) ? a : b;
  }
  if constexpr (std::is_floating_point_v<T>) {
    return op == Op::kProd ? a * b : a + b;
  } else {
    if (op == Op::kSum) return static_cast<T>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
    if (op == Op::kProd) return static_cast<T>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
    if (op == Op::kXor) return a ^ b;
    return op == Op::kAnd ? a & b : a | b;
  }
}

template <typename T>
FUSECOMM_ON_DEVICE T Scaled(T value, const Scaling& scaling) {
  if constexpr (std::is_floating_point_v<T>) {
    return scaling.divisor != 1 ? value / static_cast<T>(scaling.divisor)
                                : value * static_cast<T>(scaling.multiplier);
  } else {
    return value;
  }
}

// ---- Packing and unpacking. ----

template <typename T, size_t kLanes>
struct alignas(sizeof(T) * kLanes) Vector {
  std::array<T, kLanes> lanes;
};

template <typename Chunk, typename Whole>
FUSECOMM_ON_DEVICE Whole LoadInChunks(const std::byte* from) {
  std::array<Chunk, (sizeof(Whole) + sizeof(Chunk) - 1) / sizeof(Chunk)> chunks;
  for (size_t i = 0; i < chunks.size(); ++i) chunks[i] = reinterpret_cast<const Chunk*>(from)[i];
  Whole whole;
  memcpy(static_cast<void*>(&whole), &chunks, sizeof(whole));
  return whole;
}

// With the widest loads that the address allows.
template <typename Whole>
FUSECOMM_ON_DEVICE Whole LoadAnywhere(const std::byte* from) {
  const uintptr_t alignment = reinterpret_cast<uintptr_t>(from) | sizeof(Whole);
  if (alignment % 16 == 0) return LoadInChunks<uint4, Whole>(from);
  if (alignment % 8 == 0) return LoadInChunks<uint2, Whole>(from);
  if (alignment % 4 == 0) return LoadInChunks<uint32_t, Whole>(from);
  if (alignment % 2 == 0) return LoadInChunks<uint16_t, Whole>(from);
  return LoadInChunks<uint8_t, Whole>(from);
}

template <typename From, size_t kLanes>
FUSECOMM_ON_DEVICE Vector<From, kLanes> LoadSource(const TableEntry& entry, size_t index) {
  if (entry.from == nullptr) return {};
  return LoadAnywhere<Vector<From, kLanes>>(entry.from + index * sizeof(From));
}

// A plain copy moves words, and so needs no arithmetic on its bytes.
template <typename To, bool kPlain, typename From, size_t kLanes>
FUSECOMM_ON_DEVICE void StoreTarget(const TableHead& head, const TableEntry& entry, size_t index,
                                    const Vector<From, kLanes>& source) {
  using Words = std::conditional_t<sizeof(To) * kLanes == 16, uint4,
                                   std::conditional_t<sizeof(To) * kLanes == 8, uint2, To>>;
  std::byte* const target = entry.to + index * sizeof(To);
  Vector<To, kLanes> result{};
  if constexpr (kPlain) {
    result = source;
  } else {
    if (head.add) result = LoadInChunks<Words, Vector<To, kLanes>>(target);
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const Wide<To> value = Scaled(static_cast<Wide<To>>(source.lanes[lane]), head.scaling);
      result.lanes[lane] = static_cast<To>(
          head.add ? Combine(Op::kSum, static_cast<Wide<To>>(result.lanes[lane]), value) : value);
    }
  }
  Words words;
  memcpy(static_cast<void*>(&words), &result, sizeof(words));
  *reinterpret_cast<Words*>(target) = words;
}

// Vectors start where the target is aligned. The first block also takes the elements around them.
template <typename From, typename To, bool kPlain = false>
FUSECOMM_ON_DEVICE void CopyPart(const TableHead& head, const TableEntry& entry, size_t block,
                                 unsigned thread) {
  constexpr size_t kLanes = kVectorBytes / std::max(sizeof(From), sizeof(To));
  const size_t lead =
      std::min(entry.count, -reinterpret_cast<uintptr_t>(entry.to) / sizeof(To) % kLanes);
  const size_t vectors = (entry.count - lead) / kLanes;
  if (block == 0 && thread < entry.count - vectors * kLanes) {
    const size_t index = thread < lead ? thread : thread + vectors * kLanes;
    StoreTarget<To, kPlain>(head, entry, index, LoadSource<From, 1>(entry, index));
  }
  const size_t first = block * kVectorsAThread * kThreads + thread;
  std::array<Vector<From, kLanes>, kVectorsAThread> loaded;
#pragma unroll
  for (size_t i = 0; i < kVectorsAThread; ++i) {
    if (first + i * kThreads < vectors)
      loaded[i] = LoadSource<From, kLanes>(entry, lead + (first + i * kThreads) * kLanes);
  }
#pragma unroll
  for (size_t i = 0; i < kVectorsAThread; ++i) {
    if (first + i * kThreads < vectors)
      StoreTarget<To, kPlain>(head, entry, lead + (first + i * kThreads) * kLanes, loaded[i]);
  }
}

FUSECOMM_ON_DEVICE void CopyThread(const TableHead& head, const TableEntry* entries, Place place) {
  unsigned low = 0;
  for (unsigned high = head.entries; high - low > 1;) {
    const unsigned middle = (low + high) / 2;
    (entries[middle].first_block <= place.block ? low : high) = middle;
  }
  const TableEntry entry = entries[low];
  const size_t block = place.block - entry.first_block;
  if (head.from == DType::kUint8 && !head.add)
    return CopyPart<uint8_t, uint8_t, true>(head, entry, block, place.thread);
  WithType(head.from == DType::kFloat32 ? head.to : head.from, [&](auto other) {
    using Other = decltype(other);
    if constexpr (std::is_class_v<Other>) {
      if (head.from == DType::kFloat32)
        return CopyPart<float, Other>(head, entry, block, place.thread);
      if (head.to == DType::kFloat32)
        return CopyPart<Other, float>(head, entry, block, place.thread);
    }
    CopyPart<Other, Other>(head, entry, block, place.thread);
  });
}

// ---- Reducing in the fixed order. ----

// Adjacent sources pair up as the digits of a binary counter carry, and what is left on the stack
// at the end are the odd ones that were carried upward.
template <typename T>
FUSECOMM_ON_DEVICE T ReduceElement(const ReduceParams& params, size_t index) {
  std::array<Wide<T>, 24> stack;
  int depth = 0;
  IntegerAverage average;
  const int divisor = std::is_integral_v<T> ? params.scaling.divisor : 1;
  for (int source = 0; source < params.sources; ++source) {
    const std::byte* data =
        source == params.own_index ? params.own : params.cells + source * params.stride;
    auto value = static_cast<Wide<T>>(reinterpret_cast<const T*>(data)[index]);
    if constexpr (std::is_integral_v<T>) {
      if (divisor != 1) average.Add(value, divisor);
    }
    for (int carry = source; carry % 2 == 1; carry /= 2)
      value = Combine(params.op, stack[--depth], value);
    stack[depth++] = value;
  }
  if constexpr (std::is_integral_v<T>) {
    if (divisor != 1) return static_cast<T>(average.Result(divisor));
  }
  Wide<T> total = stack[--depth];
  while (depth > 0) total = Combine(params.op, stack[--depth], total);
  return static_cast<T>(Scaled(total, params.scaling));
}

FUSECOMM_ON_DEVICE void ReduceThread(const ReduceParams& params, Place place) {
  const size_t index = place.block * kThreads + place.thread;
  if (index >= params.count) return;
  WithType(params.dtype, [&](auto type) {
    reinterpret_cast<decltype(type)*>(params.out)[index] =
        ReduceElement<decltype(type)>(params, index);
  });
}

// ---- Guarding. It has one block, whose first thread waits before all spoil, and counts after.

FUSECOMM_ON_DEVICE bool IsSet(const uint32_t* word) {
#ifdef __CUDACC__
  return word == nullptr || *static_cast<const volatile uint32_t*>(word) != 0;
#else
  return word == nullptr || __atomic_load_n(word, __ATOMIC_ACQUIRE) != 0;
#endif
}

FUSECOMM_ON_DEVICE bool MayPass(const GuardHead& head) {
  return IsSet(head.opened) || IsSet(head.failed);
}

// With all bits set, a float of any width is a NaN.
FUSECOMM_ON_DEVICE void SpoilThread(const GuardHead& head, const Bytes* outputs, unsigned thread) {
  for (unsigned i = 0; i < head.outputs; ++i) {
    const auto [data, size] = outputs[i];
    const size_t lead = std::min(size, -reinterpret_cast<uintptr_t>(data) % sizeof(uint4));
    const size_t vectors = (size - lead) / sizeof(uint4);
    if (thread < size - vectors * sizeof(uint4))
      data[thread < lead ? thread : thread + vectors * sizeof(uint4)] = std::byte{0xff};
    for (size_t index = thread; index < vectors; index += kThreads)
      reinterpret_cast<uint4*>(data + lead)[index] = {~0U, ~0U, ~0U, ~0U};
  }
}

FUSECOMM_ON_DEVICE void CountPass(const GuardHead& head) {
  if (head.count == nullptr) return;
#ifdef __CUDACC__
  volatile uint32_t* const count = head.count;
  *count = *count + 1;
#else
  __atomic_add_fetch(head.count, 1, __ATOMIC_RELEASE);
#endif
}

// ---- Norms. ----

// Each thread adds the squares of its elements to its own entry of `sums`.
FUSECOMM_ON_DEVICE void SquaresThread(const ShortTable& table, double* sums, Place place) {
  const size_t first = place.block * kThreads + place.thread;
  double sum = 0;
  WithType(table.head.from, [&](auto type) {
    using T = decltype(type);
    for (unsigned i = 0; i < table.head.entries; ++i) {
      for (size_t index = first; index < table.entries[i].count; index += place.blocks * kThreads) {
        const auto value = static_cast<double>(
            static_cast<Wide<T>>(reinterpret_cast<const T*>(table.entries[i].from)[index]));
        sum += value * value;
      }
    }
  });
  sums[first] += sum;
}

}  // namespace fusecomm::cuda
