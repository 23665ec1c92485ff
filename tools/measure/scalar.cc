#include "tools/measure/scalar.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace fusecomm::tools {
namespace {

struct HalfFormat {
  explicit HalfFormat(DType dtype)
      : fraction_bits(dtype == DType::kFloat16 ? 10 : 7),
        bias((1 << (14 - fraction_bits)) - 1),
        infinity((2 * bias + 1) << fraction_bits) {}

  uint16_t Encode(double value) const {
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isnan(value)) return 0x7fff;
    if (std::isinf(value)) return sign | infinity;
    const int exponent = std::max(std::ilogb(value), 1 - bias);
    // With its leading one, so that rounding up carries into the exponent.
    const auto significand =
        static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent)));
    return sign | std::min(((exponent + bias - 1) << fraction_bits) + significand, infinity);
  }

  double Decode(uint16_t bits) const {
    const int magnitude = bits & 0x7fff;
    const int field = std::max(magnitude >> fraction_bits, 1);
    double value =
        std::ldexp(magnitude - ((field - 1) << fraction_bits), field - bias - fraction_bits);
    if (magnitude >= infinity) value = magnitude == infinity ? INFINITY : NAN;
    return magnitude == bits ? value : -value;
  }

  int fraction_bits;
  int bias;
  int infinity;
};

template <typename T>
T Read(const std::byte* element) {
  T value;
  std::memcpy(&value, element, sizeof(value));
  return value;
}

template <typename T>
void Write(T value, std::byte* element) {
  std::memcpy(element, &value, sizeof(value));
}

}  // namespace

void StoreScalar(DType dtype, double value, std::byte* element) {
  if (IsHalf(dtype)) return Write(HalfFormat(dtype).Encode(value), element);
  if (dtype == DType::kFloat32) return Write(static_cast<float>(value), element);
  if (dtype == DType::kFloat64) return Write(value, element);
  const auto whole = static_cast<int64_t>(value);
  std::memcpy(element, &whole, ElementBytes(dtype));
}

double LoadScalar(DType dtype, const std::byte* element) {
  switch (dtype) {
    case DType::kFloat32:
      return Read<float>(element);
    case DType::kFloat64:
      return Read<double>(element);
    case DType::kInt8:
      return Read<int8_t>(element);
    case DType::kUint8:
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
      return Read<uint8_t>(element);
    case DType::kUint16:
      return Read<uint16_t>(element);
    case DType::kUint32:
      return Read<uint32_t>(element);
    case DType::kUint64:
      return static_cast<double>(Read<uint64_t>(element));
    case DType::kInt16:
      return Read<int16_t>(element);
    case DType::kInt32:
      return Read<int32_t>(element);
    case DType::kInt64:
      return static_cast<double>(Read<int64_t>(element));
    default:
      return HalfFormat(dtype).Decode(Read<uint16_t>(element));
  }
}

double RoundScalar(DType dtype, double value) {
  std::array<std::byte, sizeof(double)> element{};
  StoreScalar(dtype, value, element.data());
  return LoadScalar(dtype, element.data());
}

double Epsilon(DType dtype) {
  if (IsHalf(dtype)) return std::ldexp(1, -HalfFormat(dtype).fraction_bits);
  if (dtype == DType::kFloat32) return FLT_EPSILON;
  return dtype == DType::kFloat64 ? DBL_EPSILON : 0;
}

}  // namespace fusecomm::tools
