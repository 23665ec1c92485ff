#include "tests/support/reference.h"

#include <cmath>
#include <cstring>
#include <random>

#include "tools/measure/scalar.h"

namespace fusecomm::test {
namespace {

using tools::LoadScalar;
using tools::RoundScalar;
using tools::StoreScalar;

template <typename T>
T Combine(Op op, T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(a) || std::isnan(b)) return NAN;
    if (op == Op::kProd) return a * b;
    if (op == Op::kSum || op == Op::kAvg) return a + b;
  } else {
    const uint64_t x = static_cast<std::make_unsigned_t<T>>(a);
    const uint64_t y = static_cast<std::make_unsigned_t<T>>(b);
    if (op == Op::kProd) return static_cast<T>(x * y);
    if (op == Op::kSum || op == Op::kAvg) return static_cast<T>(x + y);
    if (IsBitwise(op)) return op == Op::kAnd ? a & b : op == Op::kOr ? a | b : a ^ b;
  }
  return op == Op::kMin ? std::min(a, b) : std::max(a, b);
}

// Adjacent values pair up, and an odd one is carried upward.
template <typename T>
T PairUp(Op op, std::vector<T>& values) {
  for (size_t count = values.size(); count > 1; count = (count + 1) / 2) {
    for (size_t i = 0; i < count; i += 2)
      values[i / 2] = i + 1 < count ? Combine(op, values[i], values[i + 1]) : values[i];
  }
  return values[0];
}

std::vector<std::vector<size_t>> GroupByHost(const std::string& hosts) {
  std::vector<std::vector<size_t>> groups;
  std::string seen;
  for (size_t rank = 0; rank < hosts.size(); ++rank) {
    if (seen.find(hosts[rank]) == std::string::npos) {
      seen += hosts[rank];
      groups.emplace_back();
    }
    groups[seen.find(hosts[rank])].push_back(rank);
  }
  return groups;
}

template <typename T>
Bytes ReduceFloats(DType dtype, Op op, double scale, const std::vector<Bytes>& inputs,
                   const std::string& hosts) {
  const auto groups = GroupByHost(hosts);
  const bool rounds_inside = IsHalf(dtype) && groups.size() < inputs.size();
  const auto ranks = static_cast<double>(inputs.size());
  const auto scaled = [&](T value) {
    if (op == Op::kAvg && scale == 1) return value / static_cast<T>(ranks);
    return value * static_cast<T>(op == Op::kAvg ? scale / ranks : scale);
  };
  Bytes result(inputs[0].size());
  std::vector<T> inside;
  std::vector<T> across;
  for (size_t at = 0; at < result.size(); at += ElementBytes(dtype)) {
    across.clear();
    for (const std::vector<size_t>& group : groups) {
      inside.clear();
      for (const size_t rank : group)
        inside.push_back(static_cast<T>(LoadScalar(dtype, &inputs[rank][at])));
      const T partial = PairUp(op, inside);
      across.push_back(rounds_inside ? static_cast<T>(RoundScalar(dtype, scaled(partial)))
                                     : partial);
    }
    const T total = PairUp(op, across);
    StoreScalar(dtype, rounds_inside ? total : scaled(total), &result[at]);
  }
  return result;
}

template <typename T>
Bytes ReduceIntegers(Op op, const std::vector<Bytes>& inputs) {
  Bytes result(inputs[0].size());
  std::vector<T> values(inputs.size());
  for (size_t at = 0; at < result.size(); at += sizeof(T)) {
    for (size_t rank = 0; rank < inputs.size(); ++rank)
      std::memcpy(&values[rank], &inputs[rank][at], sizeof(T));
    __int128 sum = 0;
    for (const T value : values) sum += value;
    const T total = op == Op::kAvg ? static_cast<T>(sum / std::ssize(inputs)) : PairUp(op, values);
    std::memcpy(&result[at], &total, sizeof(T));
  }
  return result;
}

}  // namespace

Bytes RandomElements(DType dtype, size_t count, uint64_t seed, bool exact) {
  std::mt19937_64 random(seed);
  Bytes bytes(count * ElementBytes(dtype));
  if (!IsFloat(dtype)) {
    for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
      const uint64_t bits = random();
      std::memcpy(&bytes[at], &bits, std::min(sizeof(bits), bytes.size() - at));
    }
    return bytes;
  }
  for (size_t at = 0; at < bytes.size(); at += ElementBytes(dtype)) {
    const auto bits = static_cast<int64_t>(random());
    const double mixed =
        static_cast<double>(bits) / static_cast<double>(uint64_t{1} << (58 + (bits & 3))) / 8;
    StoreScalar(dtype, exact ? static_cast<double>((bits < 0 ? -1 : 1) * (1 + (bits & 1))) : mixed,
                &bytes[at]);
  }
  return bytes;
}

Bytes ReferenceReduce(DType dtype, Op op, double scale, const std::vector<Bytes>& inputs,
                      const std::string& hosts) {
  switch (dtype) {
    case DType::kFloat64:
      return ReduceFloats<double>(dtype, op, scale, inputs, hosts);
    case DType::kInt8:
      return ReduceIntegers<int8_t>(op, inputs);
    case DType::kUint8:
      return ReduceIntegers<uint8_t>(op, inputs);
    case DType::kInt16:
      return ReduceIntegers<int16_t>(op, inputs);
    case DType::kInt32:
      return ReduceIntegers<int32_t>(op, inputs);
    case DType::kInt64:
      return ReduceIntegers<int64_t>(op, inputs);
    default:
      return ReduceFloats<float>(dtype, op, scale, inputs, hosts);
  }
}

int64_t FirstDifference(DType dtype, std::span<const std::byte> actual,
                        std::span<const std::byte> expected) {
  if (expected.empty() || std::memcmp(actual.data(), expected.data(), expected.size()) == 0)
    return -1;
  const size_t element = ElementBytes(dtype);
  for (size_t at = 0; at < expected.size(); at += element) {
    if (std::memcmp(&actual[at], &expected[at], element) == 0) continue;
    if (IsFloat(dtype) && std::isnan(LoadScalar(dtype, &actual[at])) &&
        std::isnan(LoadScalar(dtype, &expected[at])))
      continue;
    return static_cast<int64_t>(at / element);
  }
  return -1;
}

}  // namespace fusecomm::test
