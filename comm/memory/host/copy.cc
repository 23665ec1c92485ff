#include "comm/memory/host/copy.h"

#include <algorithm>
#include <array>

#include "comm/core/numbers.h"
#include "comm/memory/host/prefetch.h"
#include "comm/os/machine.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "comm/memory/host/copy.cc"
#include "hwy/foreach_target.h"

#include "comm/memory/host/lanes-inl.h"
#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace fusecomm::kernels::HWY_NAMESPACE {
namespace {

template <CopyMethod kMethod>
void CopyLines(std::byte* target, const std::byte* source, size_t bytes) {
  const hn::CappedTag<uint32_t, kCacheLineBytes / sizeof(uint32_t)> d;
  const size_t step = hn::Lanes(d) * sizeof(uint32_t);
  size_t line = std::min(bytes, -reinterpret_cast<uintptr_t>(target) % kCacheLineBytes);
  Copy(target, source, line);
  for (; line + kCacheLineBytes <= bytes; line += kCacheLineBytes) {
    if (const size_t ahead = line + kPrefetchAheadBytes;
        kMethod != CopyMethod::kStreaming && ahead < bytes) {
      PrefetchForWrite(target + ahead);
      kMethod == CopyMethod::kPrefetchingBoth ? PrefetchForWrite(source + ahead)
                                              : hwy::Prefetch(source + ahead);
    }
    for (size_t at = line; at < line + kCacheLineBytes; at += step) {
      const auto value = LoadAnywhere(d, source + at);
      auto* const place = reinterpret_cast<uint32_t*>(target + at);
      kMethod == CopyMethod::kStreaming ? hn::Stream(value, d, place) : hn::Store(value, d, place);
    }
  }
  Copy(target + line, source + line, bytes - line);
  if (kMethod == CopyMethod::kStreaming) hwy::FlushStream();
}

void CopyAndFetchOnTarget(std::byte* target, const std::byte* source, size_t bytes,
                          const std::byte* next) {
  const hn::CappedTag<uint32_t, kCacheLineBytes / sizeof(uint32_t)> d;
  size_t line = 0;
  for (; line + kCacheLineBytes <= bytes; line += kCacheLineBytes) {
    __builtin_prefetch(next + line, /*rw=*/0, /*locality=*/2);
    for (size_t at = line; at < line + kCacheLineBytes; at += hn::Lanes(d) * sizeof(uint32_t))
      StoreAnywhere(LoadAnywhere(d, source + at), target + at);
  }
  Copy(target + line, source + line, bytes - line);
}

void CopyOnTarget(CopyMethod method, std::byte* target, const std::byte* source, size_t bytes) {
  // In the order of CopyMethod.
  static constexpr std::array kByMethod = {CopyLines<CopyMethod::kStreaming>,
                                           CopyLines<CopyMethod::kPrefetchingTarget>,
                                           CopyLines<CopyMethod::kPrefetchingBoth>};
  kByMethod[static_cast<size_t>(method)](target, source, bytes);
}

}  // namespace
}  // namespace fusecomm::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusecomm::kernels {

HWY_EXPORT(CopyOnTarget);
HWY_EXPORT(CopyAndFetchOnTarget);

void CopyBy(CopyMethod method, std::byte* target, const std::byte* source, size_t bytes) {
  if (target != source) HWY_DYNAMIC_DISPATCH(CopyOnTarget)(method, target, source, bytes);
}

void CopyIn(std::byte* target, const std::byte* source, size_t bytes, size_t whole_bytes) {
  // Within a core's own cache, memcpy is faster.
  static const size_t kLargestNear = LastLevelCacheBytes() / 16;
  if (whole_bytes <= kLargestNear || !WritePrefetchPays()) return Copy(target, source, bytes);
  CopyBy(CopyMethod::kPrefetchingTarget, target, source, bytes);
}

void CopyOut(std::byte* target, const std::byte* source, size_t bytes, size_t whole_bytes) {
  static const size_t kLargestCached = LastLevelCacheBytes() / 4;
  // Where write prefetching pays, it also beats streaming.
  if (whole_bytes <= kLargestCached || WritePrefetchPays())
    return CopyIn(target, source, bytes, whole_bytes);
  CopyBy(CopyMethod::kStreaming, target, source, bytes);
}

void CopyInAndFetch(std::byte* target, const std::byte* source, size_t bytes, size_t whole_bytes,
                    const std::byte* next) {
  static const size_t kLargestCached = LastLevelCacheBytes() / 2;
  if (whole_bytes <= kLargestCached || WritePrefetchPays())
    return CopyIn(target, source, bytes, whole_bytes);
  HWY_DYNAMIC_DISPATCH(CopyAndFetchOnTarget)(target, source, bytes, next);
}

void CopyAndPrefetch(std::byte* target, const std::byte* source, size_t bytes) {
  if (!WritePrefetchPays()) return Copy(target, source, bytes);
  CopyBy(CopyMethod::kPrefetchingBoth, target, source, bytes);
}

}  // namespace fusecomm::kernels
#endif
