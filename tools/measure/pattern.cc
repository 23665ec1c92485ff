#include "tools/measure/pattern.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "comm/core/numbers.h"
#include "tools/measure/buffers.h"
#include "tools/measure/scalar.h"

namespace fusecomm::tools {
namespace {

constexpr size_t kPeriod = 65521;
constexpr int kLargestValue = 8;

int64_t ValueAt(DType dtype, Op op, int rank, size_t index) {
  const uint64_t noise = MixHash(MixHash(rank, index), 0);
  // Only a few ranks double a product, so that it stays finite and exact.
  if (op == Op::kProd)
    return int64_t{noise % 2 == 0 ? 1 : -1} * (rank < 4 && noise % 3 == 0 ? 2 : 1);
  const auto value = static_cast<int64_t>(noise % (2 * kLargestValue + 1));
  const bool is_unsigned = dtype == DType::kUint8 || dtype >= DType::kUint16;
  return is_unsigned ? value : value - kLargestValue;
}

int64_t Combine(Op op, int64_t left, int64_t right) {
  switch (op) {
    case Op::kMin:
      return std::min(left, right);
    case Op::kMax:
      return std::max(left, right);
    case Op::kProd:
      return left * right;
    case Op::kAnd:
      return left & right;
    case Op::kOr:
      return left | right;
    case Op::kXor:
      return left ^ right;
    default:
      return left + right;
  }
}

}  // namespace

Pattern::Pattern(DType dtype, const std::vector<double>& values, double tolerance)
    : dtype_(dtype), period_(kPeriod * ElementBytes(dtype)), tolerance_(tolerance) {
  squares_before_.push_back(0);
  for (size_t i = 0; i < kPeriod; ++i) {
    StoreScalar(dtype, values[i], &period_[i * ElementBytes(dtype)]);
    const double stored =
        values_.emplace_back(LoadScalar(dtype, &period_[i * ElementBytes(dtype)]));
    squares_before_.push_back(squares_before_.back() + stored * stored);
  }
}

Pattern Pattern::OfRank(DType dtype, Op op, int rank) {
  std::vector<double> values(kPeriod);
  for (size_t i = 0; i < kPeriod; ++i) values[i] = static_cast<double>(ValueAt(dtype, op, rank, i));
  return {dtype, values, 0};
}

Pattern Pattern::OfReduction(DType dtype, Op op, int ranks, DType least_precise) {
  std::vector<double> values(kPeriod);
  for (size_t i = 0; i < kPeriod; ++i) {
    int64_t result = ValueAt(dtype, op, 0, i);
    for (int rank = 1; rank < ranks; ++rank)
      result = Combine(op, result, ValueAt(dtype, op, rank, i));
    values[i] = static_cast<double>(result);
    if (op == Op::kAvg) values[i] /= ranks;
  }
  // Whole numbers add up exactly while they are small. Otherwise allow for rounding at each level.
  // Floats that travel as int8 are quantised at most twice, each time within a step of 1/127.
  const bool quantised = IsFloat(dtype) && least_precise == DType::kInt8;
  const double epsilon = quantised ? 2.1 / 127 : Epsilon(least_precise);
  const double largest_sum = kLargestValue * ranks;
  if (op == Op::kAvg) return {dtype, values, epsilon * kLargestValue};
  return {dtype, values, op == Op::kSum && largest_sum * epsilon > 2 ? largest_sum * epsilon : 0};
}

void Pattern::Write(fusecomm_memory memory, std::byte* target, size_t phase, size_t count) const {
  const size_t element = ElementBytes(dtype_);
  for (size_t done = 0; done < count;) {
    const size_t start = (phase + done) % kPeriod;
    const size_t length = std::min(count - done, kPeriod - start);
    WriteMemory(memory, target + done * element, &period_[start * element], length * element);
    done += length;
  }
}

void Pattern::Compare(fusecomm_memory memory, const std::byte* actual, size_t phase, size_t count,
                      Deviation& deviation) const {
  const size_t element = ElementBytes(dtype_);
  for (size_t done = 0; done < count;) {
    const size_t start = (phase + done) % kPeriod;
    const size_t length = std::min(count - done, kPeriod - start);
    const std::byte* const got = ReadMemory(memory, actual + done * element, length * element);
    const std::byte* const wanted = &period_[start * element];
    done += length;
    deviation.squared_reference += squares_before_[start + length] - squares_before_[start];
    if (std::memcmp(got, wanted, length * element) == 0) continue;
    for (size_t i = 0; i < length; ++i) {
      const double error = LoadScalar(dtype_, got + i * element) - values_[start + i];
      deviation.wrong += std::abs(error) <= tolerance_ ? 0 : 1;
      deviation.squared_error += error * error;
    }
  }
}

}  // namespace fusecomm::tools
