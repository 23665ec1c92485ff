#include "comm/memory/host/copy.h"

#include <algorithm>
#include <array>

#include "comm/core/numbers.h"
#include "comm/memory/host/prefetch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "comm/memory/host/copy.cc"
#include "hwy/foreach_target.h"

#include "comm/memory/host/lanes-inl.h"
#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace fusecomm::kernels::HWY_NAMESPACE {
namespace {

// Half a line, or less. Wider vectors gain nothing here, and slow some processors' clocks.
using Tag = hn::CappedTag<uint32_t, kCacheLineBytes / 2 / sizeof(uint32_t)>;

// `target` starts a line.
template <Stores kStores>
HWY_INLINE void CopyLine(std::byte* target, const std::byte* source) {
  const Tag d;
  const size_t step = hn::Lanes(d) * sizeof(uint32_t);
  for (size_t at = 0; at < kCacheLineBytes; at += 2 * step) {
    const auto first = LoadAnywhere(d, source + at);
    const auto second = LoadAnywhere(d, source + at + step);
    StoreOrStream(first, target + at, kStores == Stores::kStreamed);
    StoreOrStream(second, target + at + step, kStores == Stores::kStreamed);
  }
}

// Calls `whole(at)` for each line that lies wholly in the target, and `part(at, bytes)` for the
// ends. With kPrefetched, `prefetch(at)` runs ahead, but not past the end: that may be another
// core's work.
template <Stores kStores>
HWY_INLINE void ForEachLine(const std::byte* target, size_t bytes, auto part, auto prefetch,
                            auto whole) {
  size_t at = std::min(bytes, BytesToNextLine(target));
  part(0, at);
  if constexpr (kStores == Stores::kPrefetched) {
    for (; at + kPrefetchAheadBytes < bytes; at += kCacheLineBytes) {
      prefetch(at + kPrefetchAheadBytes);
      whole(at);
    }
  }
#pragma GCC unroll 2
  for (; at + kCacheLineBytes <= bytes; at += kCacheLineBytes) whole(at);
  part(at, bytes - at);
  if constexpr (kStores == Stores::kStreamed) hwy::FlushStream();
}

template <Stores kStores>
void CopyAs(std::byte* target, const std::byte* source, size_t bytes) {
  ForEachLine<kStores>(
      target, bytes,
      [=](size_t at, size_t length) HWY_ATTR { Copy(target + at, source + at, length); },
      [=](size_t at) HWY_ATTR {
        PrefetchForWrite(target + at);
        hwy::Prefetch(source + at);
      },
      [=](size_t at) HWY_ATTR { CopyLine<kStores>(target + at, source + at); });
}

template <Stores kStores>
void SwapAs(std::byte* target, std::byte* cell, const std::byte* source, size_t bytes) {
  const Tag d;
  const size_t step = hn::Lanes(d) * sizeof(uint32_t);
  ForEachLine<kStores>(
      target, bytes,
      [=](size_t at, size_t length) HWY_ATTR {
        Copy(target + at, cell + at, length);
        Copy(cell + at, source + at, length);
      },
      [=](size_t at) HWY_ATTR {
        PrefetchForWrite(target + at);
        PrefetchForWrite(cell + at);
      },
      [=](size_t line) HWY_ATTR {
        CopyLine<kStores>(target + line, cell + line);
        for (size_t at = line; at < line + kCacheLineBytes; at += step)
          StoreAnywhere(LoadAnywhere(d, source + at), cell + at);
      });
}

void CopyOnTarget(Stores stores, std::byte* target, const std::byte* source, size_t bytes) {
  static constexpr std::array kByStores = {CopyAs<Stores::kPlain>, CopyAs<Stores::kPrefetched>,
                                           CopyAs<Stores::kStreamed>};
  kByStores[static_cast<size_t>(stores)](target, source, bytes);
}

void SwapOnTarget(Stores stores, std::byte* target, std::byte* cell, const std::byte* source,
                  size_t bytes) {
  static constexpr std::array kByStores = {SwapAs<Stores::kPlain>, SwapAs<Stores::kPrefetched>,
                                           SwapAs<Stores::kStreamed>};
  kByStores[static_cast<size_t>(stores)](target, cell, source, bytes);
}

}  // namespace
}  // namespace fusecomm::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusecomm::kernels {

HWY_EXPORT(CopyOnTarget);
HWY_EXPORT(SwapOnTarget);

void CopyWith(Stores stores, std::byte* target, const std::byte* source, size_t bytes) {
  if (target != source) HWY_DYNAMIC_DISPATCH(CopyOnTarget)(stores, target, source, bytes);
}

void SwapWith(Stores stores, std::byte* target, std::byte* cell, const std::byte* source,
              size_t bytes) {
  HWY_DYNAMIC_DISPATCH(SwapOnTarget)(stores, target, cell, source, bytes);
}

}  // namespace fusecomm::kernels
#endif
