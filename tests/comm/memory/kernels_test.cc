#include <fpu_control.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <numeric>
#include <random>

#include "comm/memory/host/copy.h"
#include "comm/memory/host/quantise.h"
#include "comm/memory/host/reduce.h"
#include "comm/memory/host/targets.h"
#include "hwy/targets.h"
#include "tests/support/ranks.h"
#include "tests/support/reference.h"
#include "tools/measure/scalar.h"

namespace fusecomm::test {
namespace {

void OnEveryTarget(const std::function<void()>& body) {
  for (const kernels::Target& target : kernels::AvailableTargets()) {
    INFO(target.name);
    hwy::SetSupportedTargetsForTest(target.highway_bit);
    body();
    hwy::SetSupportedTargetsForTest(0);
  }
}

Bytes Reduced(DType dtype, Op op, double scale, const std::vector<Bytes>& inputs,
              size_t target_count = 1) {
  std::vector<const std::byte*> sources(inputs.size());
  std::ranges::transform(inputs, sources.begin(), [](const Bytes& input) { return input.data(); });
  std::vector<Bytes> results(target_count, Bytes(inputs[0].size()));
  std::vector<std::byte*> targets(target_count);
  std::ranges::transform(results, targets.begin(), [](Bytes& result) { return result.data(); });
  kernels::Reduce(kernels::Reduction::Of(dtype, op, scale, static_cast<int>(inputs.size())),
                  sources, targets, inputs[0].size() / ElementBytes(dtype));
  REQUIRE(results.front() == results.back());
  return results[0];
}

Bytes Filled(DType dtype, double value, size_t count = 37) {
  Bytes bytes(count * ElementBytes(dtype));
  for (size_t at = 0; at < bytes.size(); at += ElementBytes(dtype))
    tools::StoreScalar(dtype, value, &bytes[at]);
  return bytes;
}

void CheckAgainstReference(DType dtype, Op op, double scale, const std::vector<Bytes>& inputs) {
  CAPTURE(Name(dtype), Name(op), scale, inputs.size());
  const Bytes expected = ReferenceReduce(dtype, op, scale, inputs, std::string(inputs.size(), 'a'));
  REQUIRE(FirstDifference(dtype, Reduced(dtype, op, scale, inputs, 1 + inputs[0].size() % 3),
                          expected) == -1);
}

TEST_CASE("every target matches the scalar reference, for any bits") {
  OnEveryTarget([] {
    uint64_t seed = 0;
    for (int type = 0; type <= static_cast<int>(DType::kInt64); ++type) {
      const DType dtype{type};
      for (int op = 0; op <= static_cast<int>(IsFloat(dtype) ? Op::kProd : Op::kXor); ++op) {
        for (const size_t sources : {1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 33}) {
          for (const bool any_bits : {false, true}) {  // Any bits include NaNs and subnormals.
            const size_t count = 130 + ++seed % 70;
            std::vector<Bytes> inputs(sources);
            for (Bytes& input : inputs) {
              input = any_bits ? RandomElements(DType::kUint8, count * ElementBytes(dtype), ++seed)
                               : RandomElements(dtype, count, ++seed);
            }
            CheckAgainstReference(dtype, Op{op}, 1, inputs);
            if (IsFloat(dtype) && Op{op} <= Op::kAvg)
              CheckAgainstReference(dtype, Op{op}, 0.3, inputs);
          }
        }
      }
    }
  });
}

TEST_CASE("the order is the documented tree") {
  // Left to right gives 1, since the first 1 is lost beside 1e8. In pairs, both are.
  const DType f32 = DType::kFloat32;
  CHECK(Reduced(f32, Op::kSum, 1,
                {Filled(f32, 1e8), Filled(f32, 1), Filled(f32, -1e8), Filled(f32, 1)}) ==
        Filled(f32, 0));
  // 256 + 1 is not a bfloat16, but the sum is rounded only at the end.
  const DType bf16 = DType::kBFloat16;
  CHECK(Reduced(bf16, Op::kSum, 1, {Filled(bf16, 256), Filled(bf16, 1), Filled(bf16, 1)}) ==
        Filled(bf16, 258));
}

TEST_CASE("a float16 average does not overflow") {
  const Bytes large = Filled(DType::kFloat16, 60000);
  CHECK(Reduced(DType::kFloat16, Op::kAvg, 1, {large, large, large}) == large);
}

TEST_CASE("a NaN on any rank survives min and max") {
  OnEveryTarget([] {
    for (const DType dtype :
         {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16}) {
      for (size_t position = 0; position < 5; ++position) {
        std::vector<Bytes> inputs(5, Filled(dtype, 2));
        inputs[position] = Filled(dtype, NAN);
        for (const Op op : {Op::kMin, Op::kMax})
          CHECK(FirstDifference(dtype, Reduced(dtype, op, 1, inputs), inputs[position]) == -1);
      }
    }
  });
}

// Flushes subnormals and rounds up in `body`, as a program linked with -ffast-math may.
void InAnUnusualMode(const std::function<void()>& body) {
  std::fenv_t original;
  std::fegetenv(&original);
  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  _mm_setcsr(_mm_getcsr() | 0x8040);
#else
  fpu_control_t control;
  _FPU_GETCW(control);
  _FPU_SETCW(control | 1 << 24 | 1 << 19);
#endif
  body();
  const volatile float tiny = 0x1p-140F;
  const volatile float twice = tiny + tiny;
  const int rounding = std::fegetround();
  std::fesetenv(&original);
  CHECK(twice == 0);
  CHECK(rounding == FE_UPWARD);
}

TEST_CASE("the caller's floating-point mode changes nothing, and is kept") {
  const DType f32 = DType::kFloat32;
  Bytes tiny = Filled(f32, 0x1p-140);
  const std::vector<Bytes> inexact = {Filled(f32, 1), Filled(f32, 0x1p-30)};
  Bytes sum;
  Bytes rounded;
  double squares = 0;
  InAnUnusualMode([&] {
    sum = Reduced(f32, Op::kSum, 1, {tiny, tiny});
    rounded = Reduced(f32, Op::kSum, 1, inexact);
    squares = kernels::SumOfSquares({tiny.data(), 4, f32});
  });
  CHECK(sum == Filled(f32, 0x1p-139));
  CHECK(rounded == Filled(f32, 1));
  CHECK(squares == 0x1p-278);
}

TEST_CASE("a sum of squares has the same bits on every target") {
  for (size_t count = 1000; count < 1020; ++count) {
    Bytes values = RandomElements(DType::kFloat32, count, count);
    std::array<double, 8> sums{};
    for (size_t i = 0; i < count; ++i) {
      const double value = tools::LoadScalar(DType::kFloat32, &values[4 * i]);
      sums[i % sums.size()] += value * value;
    }
    OnEveryTarget([&] {
      CHECK(kernels::SumOfSquares({values.data(), count, DType::kFloat32}) ==
            std::accumulate(sums.begin(), sums.end(), 0.0));
    });
  }
}

TEST_CASE("conversions match the scalar ones") {
  std::vector<uint16_t> every_half(1 << 16);
  std::iota(every_half.begin(), every_half.end(), 0);
  const Bytes any_floats = RandomElements(DType::kUint32, 200'003, 1);
  const auto check = [](DType from, std::span<const std::byte> source, DType to) {
    const size_t count = source.size() / ElementBytes(from);
    Bytes actual(count * ElementBytes(to));
    Bytes expected = actual;
    kernels::Convert(from, source.data(), to, actual.data(), count);
    for (size_t i = 0; i < count; ++i) {
      tools::StoreScalar(to, tools::LoadScalar(from, &source[i * ElementBytes(from)]),
                         &expected[i * ElementBytes(to)]);
    }
    CHECK(FirstDifference(to, actual, expected) == -1);
  };
  OnEveryTarget([&] {
    for (const DType half : {DType::kFloat16, DType::kBFloat16}) {
      check(half, std::as_bytes(std::span(every_half)), DType::kFloat32);
      check(DType::kFloat32, any_floats, half);
    }
  });
}

TEST_CASE("sums of squares") {
  OnEveryTarget([] {
    for (const DType dtype :
         {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16}) {
      CHECK(kernels::SumOfSquares({Filled(dtype, -3, 101).data(), 101, dtype}) == 909);
    }
  });
}

TEST_CASE("every way of copying and swapping works at any alignment") {
  const kernels::Stores stores = GENERATE(from_range(kernels::kAllStores));
  const Bytes source = RandomElements(DType::kUint8, 3100, 2);
  const Bytes old_cell = RandomElements(DType::kUint8, 3100, 3);
  OnEveryTarget([&] {
    for (size_t offset = 0; offset < 70; ++offset) {
      const size_t bytes = offset * 43;
      Bytes target(3100);
      Bytes expected = target;
      kernels::CopyWith(stores, &target[offset], &source[1], bytes);
      std::copy_n(&source[1], bytes, &expected[offset]);
      REQUIRE(target == expected);

      Bytes cell = old_cell;
      Bytes expected_cell = old_cell;
      kernels::SwapWith(stores, &target[offset], &cell[offset / 2], &source[3], bytes);
      std::copy_n(&old_cell[offset / 2], bytes, &expected[offset]);
      std::copy_n(&source[3], bytes, &expected_cell[offset / 2]);
      REQUIRE(target == expected);
      REQUIRE(cell == expected_cell);
    }
  });
}

TEST_CASE("every way of storing a sum gives the reference's bits, at any alignment") {
  const kernels::Stores stores = GENERATE(from_range(kernels::kAllStores));
  const DType dtype = GENERATE(DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16,
                               DType::kInt8, DType::kInt64);
  OnEveryTarget([&] {
    for (size_t offset = 0; offset < 70; ++offset) {
      const size_t count = offset * 19 % 1300;
      std::vector<Bytes> inputs;
      std::vector<const std::byte*> sources;
      while (inputs.size() < 2 + offset / 8 % 2)
        sources.push_back(
            inputs.emplace_back(RandomElements(dtype, count, 3 * offset + inputs.size())).data());
      const Bytes sum =
          ReferenceReduce(dtype, Op::kSum, 1, inputs, std::string(inputs.size(), 'a'));
      Bytes first(sum.size() + 200);
      Bytes second(sum.size());
      Bytes expected = first;
      std::ranges::copy(sum, &expected[offset]);
      kernels::Reduce(kernels::Reduction{dtype, Op::kSum}.With(stores), sources,
                      std::array{&first[offset], second.data()}, count);
      REQUIRE(first == expected);
      REQUIRE(second == sum);
    }
  });
}

TEST_CASE("every target quantises alike, to the nearest code, and keeps exactly what it loses") {
  const size_t count = GENERATE(1, 127, 128, 129, 1000);
  std::mt19937 random(count);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
  std::vector<Bytes> all;
  OnEveryTarget([&] {
    std::vector<float> residual(count);
    std::vector<float> decoded(count);
    Bytes& blocks = all.emplace_back(QuantisedBytes(count));
    kernels::Quantise(values.data(), count, residual.data(), blocks.data());
    kernels::Dequantise(blocks.data(), count, decoded.data());
    for (size_t i = 0; i < count; ++i) {
      float largest = 0;
      for (size_t j = i / 128 * 128; j < std::min(count, i / 128 * 128 + 128); ++j)
        largest = std::max(largest, std::abs(values[j]));
      REQUIRE(std::abs(values[i] - decoded[i]) <= largest / 253.9);
      REQUIRE(residual[i] == values[i] - decoded[i]);
    }
    kernels::Quantise(values.data(), count, residual.data(), blocks.data());
    CHECK(blocks == all.front());
  });
}

}  // namespace
}  // namespace fusecomm::test
