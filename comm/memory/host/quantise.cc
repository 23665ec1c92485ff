#include "comm/memory/host/quantise.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "comm/memory/host/standard_arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "comm/memory/host/quantise.cc"
#include "hwy/foreach_target.h"

#include "comm/memory/host/lanes-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace fusecomm::kernels::HWY_NAMESPACE {
namespace {

using Block = std::array<float, kBlockElements>;
using Codes = std::array<int8_t, kBlockElements>;
using Floats = hn::CappedTag<float, kBlockElements>;

constexpr int kLargestCode = 127;
// In a block whose scale has its sign set, the largest codes are the infinities, and this is NaN.
constexpr int kNanCode = -128;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Compared as integers, so that a NaN wins.
HWY_INLINE float LargestMagnitude(const float* values) {
  const Floats d;
  const hn::RebindToSigned<Floats> bits;
  auto largest = hn::Zero(bits);
  for (size_t i = 0; i < kBlockElements; i += hn::Lanes(d))
    largest = hn::Max(largest, hn::BitCast(bits, hn::Abs(hn::LoadU(d, values + i))));
  return std::bit_cast<float>(hn::ReduceMax(bits, largest));
}

// For values that are not finite, or so extreme that the scale or its inverse would not be.
float QuantiseUnusual(const float* values, int8_t* codes) {
  constexpr int kLargest = kLargestCode - 1;
  float largest = 0;
  for (size_t i = 0; i < kBlockElements; ++i)
    largest = std::isfinite(values[i]) ? std::max(largest, std::abs(values[i])) : largest;
  const float scale =
      std::max(std::nextafter(largest / kLargest, 0.0F), std::numeric_limits<float>::denorm_min());
  for (size_t i = 0; i < kBlockElements; ++i) {
    const float bound = std::isinf(values[i]) ? kLargestCode : kLargest;
    codes[i] = static_cast<int8_t>(std::isnan(values[i])
                                       ? kNanCode
                                       : std::clamp(std::round(values[i] / scale), -bound, bound));
  }
  return -scale;
}

// Returns the scale.
HWY_INLINE float QuantiseBlock(const float* values, float* residual, int8_t* codes) {
  const Floats d;
  float largest = LargestMagnitude(values);
  if (largest == 0) {
    std::fill_n(codes, kBlockElements, 0);
    return 0;
  }
  if (const bool usual = largest > 0x1p-100F && largest < 0x1p126F; !usual) {
    if (residual != nullptr) std::fill_n(residual, kBlockElements, 0);
    return QuantiseUnusual(values, codes);
  }
  if (residual != nullptr) {
    const auto bound = hn::Set(d, largest / 8);
    for (size_t i = 0; i < kBlockElements; i += hn::Lanes(d)) {
      const auto owed = hn::Clamp(hn::LoadU(d, residual + i), hn::Neg(bound), bound);
      hn::StoreU(hn::Add(hn::LoadU(d, values + i), owed), d, residual + i);
    }
    values = residual;
    largest = LargestMagnitude(values);
  }
  const float scale = largest / kLargestCode;
  const auto inverse = hn::Set(d, kLargestCode / largest);
  const hn::Rebind<int8_t, Floats> narrow;
  for (size_t i = 0; i < kBlockElements; i += hn::Lanes(d)) {
    const auto value = hn::LoadU(d, values + i);
    const auto code = hn::NearestInt(hn::Mul(value, inverse));
    hn::StoreU(hn::DemoteTo(narrow, code), narrow, codes + i);
    if (residual == nullptr) continue;
    hn::StoreU(hn::Sub(value, hn::Mul(hn::ConvertTo(d, code), hn::Set(d, scale))), d, residual + i);
  }
  return scale;
}

HWY_INLINE void DequantiseBlock(float scale, const int8_t* codes, float* values) {
  const Floats d;
  const hn::Rebind<int8_t, Floats> narrow;
  for (size_t i = 0; i < kBlockElements; i += hn::Lanes(d)) {
    const auto code = hn::PromoteTo(hn::RebindToSigned<Floats>(), hn::LoadU(narrow, codes + i));
    hn::StoreU(hn::Mul(hn::ConvertTo(d, code), hn::Set(d, std::abs(scale))), d, values + i);
  }
  for (size_t i = 0; i < kBlockElements && std::signbit(scale); ++i) {
    if (codes[i] == kNanCode) values[i] = std::numeric_limits<float>::quiet_NaN();
    if (std::abs(codes[i]) == kLargestCode) values[i] = codes[i] > 0 ? kInfinity : -kInfinity;
  }
}

void QuantiseOnTarget(const float* values, size_t count, float* residual, std::byte* blocks) {
  for (size_t at = 0; at < count; at += kBlockElements, blocks += QuantisedBytes(kBlockElements)) {
    float* const owed = residual == nullptr ? nullptr : residual + at;
    auto* const codes = reinterpret_cast<int8_t*>(blocks + sizeof(float));
    float scale = 0;
    if (const size_t rest = count - at; rest >= kBlockElements) {
      scale = QuantiseBlock(values + at, owed, codes);
    } else {
      Block padded{};
      Block padded_owed{};
      Codes padded_codes;
      std::copy_n(values + at, rest, padded.begin());
      if (owed != nullptr) std::copy_n(owed, rest, padded_owed.begin());
      scale = QuantiseBlock(padded.data(), padded_owed.data(), padded_codes.data());
      if (owed != nullptr) std::copy_n(padded_owed.begin(), rest, owed);
      std::copy_n(padded_codes.begin(), rest, codes);
    }
    std::memcpy(blocks, &scale, sizeof(scale));
  }
}

void DequantiseOnTarget(const std::byte* blocks, size_t count, float* values) {
  for (size_t at = 0; at < count; at += kBlockElements, blocks += QuantisedBytes(kBlockElements)) {
    const auto* const codes = reinterpret_cast<const int8_t*>(blocks + sizeof(float));
    float scale = 0;
    std::memcpy(&scale, blocks, sizeof(scale));
    if (const size_t rest = count - at; rest >= kBlockElements) {
      DequantiseBlock(scale, codes, values + at);
    } else {
      Codes padded_codes{};
      Block padded;
      std::copy_n(codes, rest, padded_codes.begin());
      DequantiseBlock(scale, padded_codes.data(), padded.data());
      std::copy_n(padded.begin(), rest, values + at);
    }
  }
}

}  // namespace
}  // namespace fusecomm::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusecomm::kernels {

HWY_EXPORT(QuantiseOnTarget);
HWY_EXPORT(DequantiseOnTarget);

void Quantise(const float* values, size_t count, float* residual, std::byte* blocks) {
  [[maybe_unused]] const StandardArithmetic arithmetic;
  HWY_DYNAMIC_DISPATCH(QuantiseOnTarget)(values, count, residual, blocks);
}

void Dequantise(const std::byte* blocks, size_t count, float* values) {
  [[maybe_unused]] const StandardArithmetic arithmetic;
  HWY_DYNAMIC_DISPATCH(DequantiseOnTarget)(blocks, count, values);
}

}  // namespace fusecomm::kernels
#endif
