#include "comm/memory/host/reduce.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "comm/core/integer_average.h"
#include "comm/memory/host/prefetch.h"
#include "comm/memory/host/standard_arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "comm/memory/host/reduce.cc"
#include "hwy/foreach_target.h"

#include "comm/memory/host/lanes-inl.h"
#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace fusecomm::kernels::HWY_NAMESPACE {
namespace {

using Sources = std::span<const std::byte* const>;
using Targets = std::span<std::byte* const>;

template <Op kOp, class V>
HWY_INLINE V Combine(V left, V right) {
  constexpr bool kFloat = hwy::IsFloat<hn::TFromV<V>>();
  if constexpr (kOp == Op::kSum) return hn::Add(left, right);
  if constexpr (kOp == Op::kProd) return hn::Mul(left, right);
  if constexpr (kOp == Op::kAnd) return hn::And(left, right);
  if constexpr (kOp == Op::kOr) return hn::Or(left, right);
  if constexpr (kOp == Op::kXor) return hn::Xor(left, right);
  if constexpr (kOp == Op::kMin && !kFloat) return hn::Min(left, right);
  if constexpr (kOp == Op::kMax && !kFloat) return hn::Max(left, right);
  if constexpr ((kOp == Op::kMin || kOp == Op::kMax) && kFloat) {
    // The instructions for min and max drop NaNs, and differ between processors on signed zeros.
    const auto right_wins = kOp == Op::kMin ? hn::Lt(right, left) : hn::Gt(right, left);
    return hn::IfThenElse(hn::Or(right_wins, hn::IsNaN(right)), right, left);
  }
}

template <typename T, Op kOp, class D>
HWY_INLINE hn::Vec<D> SmallTree(D d, const std::byte* const* sources, size_t n, size_t at) {
  auto left = LoadWide<T>(d, sources[0] + at);
  if (n == 1) return left;
  left = Combine<kOp>(left, LoadWide<T>(d, sources[1] + at));
  if (n == 2) return left;
  auto right = LoadWide<T>(d, sources[2] + at);
  if (n == 4) right = Combine<kOp>(right, LoadWide<T>(d, sources[3] + at));
  return Combine<kOp>(left, right);
}

// Pairing adjacent sources level by level splits them at the largest power of two below `n`.
template <typename T, Op kOp, class D>
HWY_NOINLINE hn::Vec<D> Tree(D d, const std::byte* const* sources, size_t n, size_t at) {
  if (n <= 4) return SmallTree<T, kOp>(d, sources, n, at);
  const size_t left = std::bit_floor(n - 1);
  return Combine<kOp>(Tree<T, kOp>(d, sources, left, at),
                      Tree<T, kOp>(d, sources + left, n - left, at));
}

// Whether any of the elements of type T that are stored as `bits` is infinite or NaN.
template <typename T, class V>
HWY_INLINE bool AnyNonFinite(V bits) {
  const hn::Repartition<hwy::MakeUnsigned<T>, hn::DFromV<V>> u;
  const auto exponent = hn::Set(u, hwy::ExponentMask<T>());
  return !hn::AllFalse(u, hn::Eq(hn::And(hn::BitCast(u, bits), exponent), exponent));
}

// What lies past the `end` of a pass may be another core's work.
HWY_INLINE size_t EndOfPrefetch(Stores stores, size_t end) {
  return stores == Stores::kPrefetched && end > kPrefetchAheadBytes ? end - kPrefetchAheadBytes : 0;
}

// Reduces whole vectors from byte `at`, and returns where it stopped. If `kWatched`, that may be
// before a result that is not finite.
template <typename T, Op kOp, bool kWatched, class D>
HWY_INLINE size_t ReduceAny(D d, const Reduction& reduction, Sources sources, Targets targets,
                            size_t at, size_t end, Stores stores = Stores::kPlain) {
  const size_t step = hn::Lanes(d) * sizeof(T);
  const size_t prefetch_end = EndOfPrefetch(stores, end);
  for (; at + step <= end; at += step) {
    if (at < prefetch_end) {
      for (const std::byte* target : targets) PrefetchForWrite(target + at + kPrefetchAheadBytes);
    }
    auto value = sources.size() <= 4 ? SmallTree<T, kOp>(d, sources.data(), sources.size(), at)
                                     : Tree<T, kOp>(d, sources.data(), sources.size(), at);
    if constexpr (kOp == Op::kSum && hwy::IsFloat<Wide<T>>()) {
      value = reduction.divisor != 1
                  ? hn::Div(value, hn::Set(d, static_cast<Wide<T>>(reduction.divisor)))
                  : hn::Mul(value, hn::Set(d, static_cast<Wide<T>>(reduction.multiplier)));
    }
    const auto result = Narrow<T>(d, value);
    if constexpr (kWatched) {
      if (HWY_UNLIKELY(AnyNonFinite<T>(result))) break;
    }
    StoreOrStream(result, targets.front() + at, stores == Stores::kStreamed);
    for (std::byte* target : targets.subspan(1)) StoreAnywhere(result, target + at);
  }
  return at;
}

// The bits to store for one vector from each of two sources.
template <typename T, Op kOp, class D>
HWY_INLINE auto CombinePair(D d, const std::byte* left, const std::byte* right,
                            hn::Vec<D> multiplier) {
  const auto combine = [multiplier](hn::Vec<D> one, hn::Vec<D> other) HWY_ATTR {
    auto value = Combine<kOp>(one, other);
    if constexpr (kOp == Op::kSum && hwy::IsFloat<Wide<T>>()) value = hn::Mul(value, multiplier);
    return value;
  };
  if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
    // Each lane holds two elements, and either is a float32 in the upper half: no shuffles.
    const hn::RebindToUnsigned<D> u;
    const auto upper = hn::Set(u, 0xffff0000);
    const auto one = LoadAnywhere(u, left);
    const auto other = LoadAnywhere(u, right);
    const auto low = RoundToUpperHalf(
        combine(hn::BitCast(d, hn::ShiftLeft<16>(one)), hn::BitCast(d, hn::ShiftLeft<16>(other))));
    const auto high = RoundToUpperHalf(
        combine(hn::BitCast(d, hn::And(one, upper)), hn::BitCast(d, hn::And(other, upper))));
    return hn::OrAnd(hn::ShiftRight<16>(low), high, upper);
  } else {
    return Narrow<T>(d, combine(LoadWide<T>(d, left), LoadWide<T>(d, right)));
  }
}

// Two sources and at most two targets, with every pointer in a register.
template <typename T, Op kOp, bool kWatched, class D>
HWY_INLINE size_t ReducePair(D d, const Reduction& reduction, Sources sources, Targets targets,
                             size_t at, size_t end, Stores stores) {
  const size_t step = hn::Lanes(d) * sizeof(T) * (std::is_same_v<T, hwy::bfloat16_t> ? 2 : 1);
  const std::byte* const left = sources[0];
  const std::byte* const right = sources[1];
  std::byte* const first = targets.front();
  std::byte* const second = targets.back();
  const auto multiplier = hn::Set(d, static_cast<Wide<T>>(reduction.multiplier));
  const size_t prefetch_end = EndOfPrefetch(stores, end);
  for (; at + step <= end; at += step) {
    if (at < prefetch_end) {
      PrefetchForWrite(first + at + kPrefetchAheadBytes);
      PrefetchForWrite(second + at + kPrefetchAheadBytes);
    }
    const auto result = CombinePair<T, kOp>(d, left + at, right + at, multiplier);
    if constexpr (kWatched) {
      if (HWY_UNLIKELY(AnyNonFinite<T>(result))) break;
    }
    StoreOrStream(result, first + at, stores == Stores::kStreamed);
    if (second != first) StoreAnywhere(result, second + at);
  }
  return at;
}

template <typename T>
void AverageIntegers(Sources sources, Targets targets, size_t bytes, int divisor) {
  for (size_t at = 0; at < bytes; at += sizeof(T)) {
    T value;
    IntegerAverage average;
    for (const std::byte* source : sources) {
      std::memcpy(&value, source + at, sizeof(T));
      if constexpr (sizeof(T) < sizeof(int64_t)) {
        average.remainders += value;
      } else {
        average.Add(value, divisor);
      }
    }
    value = static_cast<T>(average.Result(divisor));
    for (std::byte* target : targets) std::memcpy(target + at, &value, sizeof(T));
  }
}

// Returns how many elements it has done: all, unless `kWatched`.
template <typename T, Op kOp, bool kWatched = false>
size_t ReduceAs(const Reduction& reduction, Sources sources, Targets targets, size_t count) {
  constexpr bool kFloat = hwy::IsFloat<Wide<T>>();
  const hn::ScalableTag<Wide<T>> full;
  const size_t bytes = count * sizeof(T);
  if constexpr (kOp == Op::kSum && !kFloat) {
    if (reduction.divisor != 1) {
      AverageIntegers<T>(sources, targets, bytes, reduction.divisor);
      return count;
    }
  }
  // Streaming starts at a cache line, which an element that is not aligned never does.
  Stores stores = reduction.stores;
  size_t head = 0;
  if (stores == Stores::kStreamed) {
    head = BytesToNextLine(targets.front());
    if (head % sizeof(T) != 0 || head > bytes)
      std::tie(stores, head) = std::pair(Stores::kPlain, 0);
  }
  const auto one_by_one = [&](size_t at, size_t end) HWY_ATTR {
    return ReduceAny<T, kOp, kWatched>(hn::CappedTag<Wide<T>, 1>(), reduction, sources, targets, at,
                                       end);
  };
  size_t done = one_by_one(0, head);
  if (done < head) return done / sizeof(T);
  const bool pair = sources.size() == 2 && targets.size() <= 2 && reduction.divisor == 1;
  done = pair ? ReducePair<T, kOp, kWatched>(full, reduction, sources, targets, head, bytes, stores)
              : ReduceAny<T, kOp, kWatched>(full, reduction, sources, targets, head, bytes, stores);
  if (stores == Stores::kStreamed) hwy::FlushStream();
  const size_t end = one_by_one(done, bytes);
  return end / sizeof(T);
}

template <typename T>
size_t ReduceType(const Reduction& reduction, Sources sources, Targets targets, size_t count) {
  switch (reduction.op) {
    case Op::kMin:
      return ReduceAs<T, Op::kMin>(reduction, sources, targets, count);
    case Op::kMax:
      return ReduceAs<T, Op::kMax>(reduction, sources, targets, count);
    case Op::kProd:
      return ReduceAs<T, Op::kProd>(reduction, sources, targets, count);
    case Op::kAnd:
      return ReduceAs<uint8_t, Op::kAnd>(reduction, sources, targets, count * sizeof(T));
    case Op::kOr:
      return ReduceAs<uint8_t, Op::kOr>(reduction, sources, targets, count * sizeof(T));
    case Op::kXor:
      return ReduceAs<uint8_t, Op::kXor>(reduction, sources, targets, count * sizeof(T));
    default:
      if constexpr (hwy::IsFloat<Wide<T>>()) {
        if (reduction.watcher != nullptr)
          return ReduceAs<T, Op::kSum, true>(reduction, sources, targets, count);
      }
      return ReduceAs<T, Op::kSum>(reduction, sources, targets, count);
  }
}

// The other operators give the bits that they give the signed type.
template <typename T>
size_t ReduceUnsigned(const Reduction& reduction, Sources sources, Targets targets, size_t count) {
  if (reduction.op == Op::kMin) return ReduceAs<T, Op::kMin>(reduction, sources, targets, count);
  if (reduction.op == Op::kMax) return ReduceAs<T, Op::kMax>(reduction, sources, targets, count);
  return ReduceType<std::make_signed_t<T>>(reduction, sources, targets, count);
}

size_t ReduceBool(const Reduction& reduction, Sources sources, Targets targets, size_t count) {
  Reduction bitwise = reduction;
  if (reduction.op == Op::kSum || reduction.op == Op::kMax) bitwise.op = Op::kOr;
  if (reduction.op == Op::kProd || reduction.op == Op::kMin) bitwise.op = Op::kAnd;
  return ReduceType<uint8_t>(bitwise, sources, targets, count);
}

template <typename T>
std::array<T, 2> ComplexProduct(Sources sources, size_t at) {
  std::array<T, 2> value{};
  if (sources.size() == 1) {
    std::memcpy(value.data(), sources[0] + at, sizeof(value));
    return value;
  }
  const size_t left = std::bit_floor(sources.size() - 1);
  const auto [a, b] = ComplexProduct<T>(sources.first(left), at);
  const auto [c, d] = ComplexProduct<T>(sources.subspan(left), at);
  return {a * c - b * d, a * d + b * c};
}

template <typename T>
size_t ReduceComplex(const Reduction& reduction, Sources sources, Targets targets, size_t count) {
  if (reduction.op != Op::kProd) return ReduceType<T>(reduction, sources, targets, 2 * count) / 2;
  for (size_t at = 0; at < count * 2 * sizeof(T); at += 2 * sizeof(T)) {
    const std::array<T, 2> product = ComplexProduct<T>(sources, at);
    for (std::byte* target : targets) std::memcpy(target + at, product.data(), sizeof(product));
  }
  return count;
}

size_t ReduceOnTarget(const Reduction& reduction, Sources sources, Targets targets, size_t count) {
  // In the order of DType.
  static constexpr std::array<decltype(&ReduceBool), kDTypes.size()> kByType = {
      ReduceType<float>,
      ReduceType<double>,
      ReduceType<hwy::float16_t>,
      ReduceType<hwy::bfloat16_t>,
      ReduceType<int8_t>,
      ReduceType<uint8_t>,
      ReduceType<int16_t>,
      ReduceType<int32_t>,
      ReduceType<int64_t>,
      ReduceBool,
      ReduceUnsigned<uint16_t>,
      ReduceUnsigned<uint32_t>,
      ReduceUnsigned<uint64_t>,
      nullptr,
      nullptr,
      ReduceComplex<float>,
      ReduceComplex<double>};
  return kByType[static_cast<size_t>(reduction.dtype)](reduction, sources, targets, count);
}

template <typename T>
size_t FindNonFiniteAs(const std::byte* data, size_t count) {
  const hn::ScalableTag<hwy::MakeUnsigned<T>> full;
  const hn::CappedTag<hwy::MakeUnsigned<T>, 1> one;
  size_t i = 0;
  while (i + hn::Lanes(full) <= count && !AnyNonFinite<T>(LoadAnywhere(full, data + i * sizeof(T))))
    i += hn::Lanes(full);
  while (i < count && !AnyNonFinite<T>(LoadAnywhere(one, data + i * sizeof(T)))) ++i;
  return i;
}

size_t FindNonFiniteOnTarget(DType dtype, const std::byte* data, size_t count) {
  // In the order of DType.
  static constexpr std::array kByType = {FindNonFiniteAs<float>, FindNonFiniteAs<double>,
                                         FindNonFiniteAs<hwy::float16_t>,
                                         FindNonFiniteAs<hwy::bfloat16_t>};
  return kByType[static_cast<size_t>(dtype)](data, count);
}

template <typename From, typename To>
void ConvertAs(const std::byte* source, std::byte* target, size_t count) {
  const hn::ScalableTag<float> full;
  const hn::CappedTag<float, 1> one;
  size_t i = 0;
  for (; i + hn::Lanes(full) <= count; i += hn::Lanes(full)) {
    StoreAnywhere(Narrow<To>(full, LoadWide<From>(full, source + i * sizeof(From))),
                  target + i * sizeof(To));
  }
  for (; i < count; ++i) {
    StoreAnywhere(Narrow<To>(one, LoadWide<From>(one, source + i * sizeof(From))),
                  target + i * sizeof(To));
  }
}

void ConvertOnTarget(DType from, const std::byte* source, DType to, std::byte* target,
                     size_t count) {
  if (from == DType::kFloat16) return ConvertAs<hwy::float16_t, float>(source, target, count);
  if (from == DType::kBFloat16) return ConvertAs<hwy::bfloat16_t, float>(source, target, count);
  if (to == DType::kFloat16) return ConvertAs<float, hwy::float16_t>(source, target, count);
  ConvertAs<float, hwy::bfloat16_t>(source, target, count);
}

// As many as the widest vector has, on every processor, so that all give the same sum.
using PartialSums = std::array<double, 8>;

// Adds the squares of the elements from `first` to `end` to the partial sums in turn.
template <typename T, class D>
HWY_INLINE void AddSquares(D d, const std::byte* data, size_t first, size_t end,
                           PartialSums& sums) {
  for (size_t i = 0; first + i < end; i += hn::Lanes(d)) {
    const auto loaded = LoadWide<T>(hn::Rebind<Wide<T>, D>(), data + (first + i) * sizeof(T));
    hn::Vec<D> value;
    if constexpr (std::is_same_v<T, double>) {
      value = loaded;
    } else {
      value = hn::PromoteTo(d, loaded);
    }
    hn::StoreU(hn::Add(hn::LoadU(d, &sums[i]), hn::Mul(value, value)), d, &sums[i]);
  }
}

template <typename T>
double SumOfSquaresAs(const std::byte* data, size_t count) {
  PartialSums sums{};
  size_t i = 0;
  for (; i + sums.size() <= count; i += sums.size())
    AddSquares<T>(hn::CappedTag<double, sums.size()>(), data, i, i + sums.size(), sums);
  AddSquares<T>(hn::CappedTag<double, 1>(), data, i, count, sums);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

double SumOfSquaresOnTarget(const Elements& elements) {
  // In the order of DType.
  static constexpr std::array kByType = {SumOfSquaresAs<float>, SumOfSquaresAs<double>,
                                         SumOfSquaresAs<hwy::float16_t>,
                                         SumOfSquaresAs<hwy::bfloat16_t>};
  return kByType[static_cast<size_t>(elements.dtype)](elements.data, elements.count);
}

}  // namespace
}  // namespace fusecomm::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusecomm::kernels {
namespace {

HWY_EXPORT(ReduceOnTarget);
HWY_EXPORT(FindNonFiniteOnTarget);
HWY_EXPORT(ConvertOnTarget);
HWY_EXPORT(SumOfSquaresOnTarget);

// Goes on from element `done`, whose result is not finite.
[[gnu::cold]] void ReportAndFinish(const Reduction& reduction,
                                   std::span<const std::byte* const> sources,
                                   std::span<std::byte* const> targets, size_t done, size_t count,
                                   size_t offset) {
  const size_t element = ElementBytes(reduction.dtype);
  const size_t first = offset / element;
  reduction.watcher->NoteResult();
  for (size_t source = 0; source < sources.size() && reduction.ranks != nullptr; ++source) {
    for (size_t i = done; i < count;) {
      i += FindNonFinite(reduction.dtype, sources[source] + i * element, count - i);
      if (i < count) i = reduction.watcher->NoteInput(reduction.ranks[source], first + i) - first;
    }
  }
  std::vector<const std::byte*> later_sources(sources.begin(), sources.end());
  std::vector<std::byte*> later_targets(targets.begin(), targets.end());
  for (const std::byte*& source : later_sources) source += done * element;
  for (std::byte*& target : later_targets) target += done * element;
  Reduce(reduction.WatchedBy(nullptr, nullptr), later_sources, later_targets, count - done);
}

}  // namespace

Reduction Reduction::Of(DType dtype, Op op, double scale, int ranks) {
  if (op != Op::kAvg) return {dtype, op, scale};
  // 1/ranks is exact for a power of two. Otherwise only dividing gives the nearest average.
  if ((IsFloat(dtype) || IsComplex(dtype)) &&
      (scale != 1 || std::has_single_bit(static_cast<unsigned>(ranks)))) {
    return {dtype, Op::kSum, scale / ranks};
  }
  return {dtype, Op::kSum, 1, ranks};
}

void Reduce(const Reduction& reduction, std::span<const std::byte* const> sources,
            std::span<std::byte* const> targets, size_t count, size_t offset) {
  [[maybe_unused]] const StandardArithmetic arithmetic;
  const size_t done = HWY_DYNAMIC_DISPATCH(ReduceOnTarget)(reduction, sources, targets, count);
  if (done < count) [[unlikely]]
    ReportAndFinish(reduction, sources, targets, done, count, offset);
}

size_t FindNonFinite(DType dtype, const std::byte* data, size_t count) {
  return HWY_DYNAMIC_DISPATCH(FindNonFiniteOnTarget)(dtype, data, count);
}

void Convert(DType from, const std::byte* source, DType to, std::byte* target, size_t count) {
  [[maybe_unused]] const StandardArithmetic arithmetic;
  HWY_DYNAMIC_DISPATCH(ConvertOnTarget)(from, source, to, target, count);
}

double SumOfSquares(const Elements& elements) {
  [[maybe_unused]] const StandardArithmetic arithmetic;
  return HWY_DYNAMIC_DISPATCH(SumOfSquaresOnTarget)(elements);
}

}  // namespace fusecomm::kernels
#endif
