#include "comm/kernels/copy.h"

#include <algorithm>

#include "comm/core/numbers.h"
#include "comm/os/machine.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "comm/kernels/copy.cc"
#include "hwy/foreach_target.h"

#include "comm/kernels/lanes-inl.h"
#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace fusecomm::kernels::HWY_NAMESPACE {
namespace {

void StreamOnTarget(std::byte* target, const std::byte* source, size_t bytes) {
  const hn::CappedTag<uint32_t, kCacheLineBytes / sizeof(uint32_t)> d;
  const size_t step = hn::Lanes(d) * sizeof(uint32_t);
  size_t at = std::min(bytes, -reinterpret_cast<uintptr_t>(target) % kCacheLineBytes);
  Copy(target, source, at);
  for (; at + step <= bytes; at += step) {
    hn::Stream(LoadAnywhere(d, source + at), d, reinterpret_cast<uint32_t*>(target + at));
  }
  Copy(target + at, source + at, bytes - at);
  hwy::FlushStream();
}

}  // namespace
}  // namespace fusecomm::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusecomm::kernels {

HWY_EXPORT(StreamOnTarget);

void CopyOut(std::byte* target, const std::byte* source, size_t bytes, size_t whole_bytes) {
  static const size_t kLargestCached = LastLevelCacheBytes() / 4;
  if (whole_bytes <= kLargestCached || target == source) return Copy(target, source, bytes);
  HWY_DYNAMIC_DISPATCH(StreamOnTarget)(target, source, bytes);
}

}  // namespace fusecomm::kernels
#endif
