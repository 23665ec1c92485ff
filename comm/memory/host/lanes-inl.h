// Loads and stores that widen 16-bit floats to float32 lanes and round them back.
// Highway includes this once for each target, hence the toggling guard.
#if defined(FUSECOMM_KERNELS_LANES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSECOMM_KERNELS_LANES_INL_H_
#undef FUSECOMM_KERNELS_LANES_INL_H_
#else
#define FUSECOMM_KERNELS_LANES_INL_H_
#endif

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace fusecomm::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// The type in which elements stored as T are combined.
template <typename T>
using Wide = std::conditional_t<hwy::IsSpecialFloat<T>(), float, T>;

// Without an instruction for it, Highway widens infinities and NaNs to finite numbers.
inline constexpr bool kEmulatesFloat16 =
    (HWY_TARGET & (HWY_SSE4 | HWY_SSSE3 | HWY_SSE2 | HWY_EMU128 | HWY_SCALAR)) != 0;

// Through bytes, because the address need not suit the element type.
template <class D>
HWY_INLINE hn::Vec<D> LoadAnywhere(D d, const std::byte* from) {
  const hn::Repartition<uint8_t, D> bytes;
  return hn::BitCast(d, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(from)));
}

template <class V>
HWY_INLINE void StoreAnywhere(V value, std::byte* to) {
  const hn::Repartition<uint8_t, hn::DFromV<V>> bytes;
  hn::StoreU(hn::BitCast(bytes, value), bytes, reinterpret_cast<uint8_t*>(to));
}

// If `streamed`, `to` is aligned to the vector. One that is too short for that is stored as usual.
template <class V>
HWY_INLINE void StoreOrStream(V value, std::byte* to, bool streamed) {
  if constexpr (hn::DFromV<V>().MaxBytes() >= 16) {
    const hn::Repartition<uint32_t, hn::DFromV<V>> words;
    if (streamed)
      return hn::Stream(hn::BitCast(words, value), words, reinterpret_cast<uint32_t*>(to));
  }
  StoreAnywhere(value, to);
}

template <typename T, class D>
HWY_INLINE hn::Vec<D> LoadWide(D d, const std::byte* from) {
  if constexpr (std::is_same_v<T, hwy::float16_t> && kEmulatesFloat16) {
    const hn::RebindToUnsigned<D> u;
    const auto bits = hn::PromoteTo(u, LoadAnywhere(hn::Rebind<uint16_t, D>(), from));
    const auto magnitude = hn::ShiftLeft<13>(hn::And(bits, hn::Set(u, 0x7fff)));
    const auto finite = hn::Mul(hn::BitCast(d, magnitude), hn::Set(d, 0x1p112F));
    const auto beyond = hn::BitCast(d, hn::Or(magnitude, hn::Set(u, 0x7f800000)));
    return hn::CopySignToAbs(hn::IfThenElse(hn::Lt(finite, hn::Set(d, 0x1p16F)), finite, beyond),
                             hn::BitCast(d, hn::ShiftLeft<16>(bits)));
  } else if constexpr (hwy::IsSpecialFloat<T>()) {
    const hn::Rebind<T, D> stored;
    return hn::PromoteTo(d, hn::BitCast(stored, LoadAnywhere(hn::Rebind<uint16_t, D>(), from)));
  } else {
    return LoadAnywhere(d, from);
  }
}

// The nearest bfloat16 in the upper half of each lane, above leftover bits. By hand, because the
// processors' own conversion flushes subnormals on some targets.
template <class V>
HWY_INLINE auto RoundToUpperHalf(V value) {
  const hn::RebindToUnsigned<hn::DFromV<V>> u;
  const auto bits = hn::BitCast(u, value);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(u, 1));
  const auto rounded = hn::Add(bits, hn::Add(odd, hn::Set(u, 0x7fff)));
  return hn::IfThenElse(hn::RebindMask(u, hn::IsNaN(value)), hn::Or(bits, hn::Set(u, 0x400000)),
                        rounded);
}

// The bits to store for `value`.
template <typename T, class D>
HWY_INLINE auto Narrow(D /*d*/, hn::Vec<D> value) {
  if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
    return hn::TruncateTo(hn::Rebind<uint16_t, D>(), hn::ShiftRight<16>(RoundToUpperHalf(value)));
  } else if constexpr (std::is_same_v<T, hwy::float16_t>) {
    return hn::BitCast(hn::Rebind<uint16_t, D>(), hn::DemoteTo(hn::Rebind<T, D>(), value));
  } else {
    return value;
  }
}

}  // namespace fusecomm::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
