// Element types and reduction operators. Their numbers are those of the C ABI.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace fusecomm {

enum class DType : int32_t {
  kFloat32,
  kFloat64,
  kFloat16,
  kBFloat16,
  kInt8,
  kUint8,
  kInt16,
  kInt32,
  kInt64,
  kBool,
  kUint16,
  kUint32,
  kUint64,
  kFloat8E4M3,
  kFloat8E5M2,
  kComplex64,
  kComplex128,
};

enum class Op : int32_t { kSum, kAvg, kMin, kMax, kProd, kAnd, kOr, kXor };

struct DTypeTraits {
  std::string_view name;
  size_t bytes;
};

inline constexpr auto kDTypes = std::to_array<DTypeTraits>({
    {"float32", 4},
    {"float64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"int8", 1},
    {"uint8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"bool", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"complex64", 8},
    {"complex128", 16},
});

inline constexpr auto kOpNames =
    std::to_array<std::string_view>({"sum", "avg", "min", "max", "prod", "and", "or", "xor"});

constexpr bool IsValid(DType dtype) { return static_cast<size_t>(dtype) < kDTypes.size(); }
constexpr bool IsValid(Op op) { return static_cast<size_t>(op) < kOpNames.size(); }
constexpr std::string_view Name(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].name; }
constexpr std::string_view Name(Op op) { return kOpNames[static_cast<size_t>(op)]; }
constexpr size_t ElementBytes(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].bytes; }

// What every back end reduces with every operator. The host takes more.
constexpr bool IsArithmetic(DType dtype) { return dtype <= DType::kInt64; }
constexpr bool IsComplex(DType dtype) { return dtype >= DType::kComplex64; }
constexpr bool IsFloat(DType dtype) { return dtype <= DType::kBFloat16; }
constexpr bool IsHalf(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }
constexpr bool IsBitwise(Op op) { return op >= Op::kAnd; }

}  // namespace fusecomm
