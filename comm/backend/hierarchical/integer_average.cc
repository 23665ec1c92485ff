#include "comm/backend/hierarchical/integer_average.h"

#include <cstring>

#include "comm/core/integer_average.h"

namespace fusecomm::hierarchical {
namespace {

template <typename Body>
void WithIntegerType(DType dtype, Body body) {
  if (dtype == DType::kInt8) return body(int8_t{});
  if (dtype == DType::kUint8) return body(uint8_t{});
  if (dtype == DType::kInt16) return body(int16_t{});
  return dtype == DType::kInt32 ? body(int32_t{}) : body(int64_t{});
}

}  // namespace

WideAverage::WideAverage(const Call& call, int rank, int size)
    : call_(call),
      size_(size),
      words_(call.dtype == DType::kInt64 ? 2 : 1),
      counts_(call.counts.begin(), call.counts.end()),
      sum_(call) {
  const bool scatters = call.collective == Collective::kReduceScatter;
  const size_t inputs = scatters && counts_.empty() ? call.count * size : call.total_count();
  const size_t outputs = counts_.empty() ? call.count : counts_[rank];
  in_.resize(inputs * words_);
  if (call.collective != Collective::kReduce || rank == call.root) out_.resize(outputs * words_);
  WithIntegerType(call.dtype, [&](auto value) {
    for (size_t i = 0; i < inputs; ++i) {
      std::memcpy(&value, call.in_bytes() + i * sizeof(value), sizeof(value));
      IntegerAverage own{.remainders = value};
      if (words_ == 2) (own = {}).Add(value, size);
      in_[i * words_] = own.quotients;
      in_[(i + 1) * words_ - 1] = own.remainders;
    }
  });
  for (size_t& count : counts_) count *= words_;
  sum_.dtype = DType::kInt64;
  sum_.op = Op::kSum;
  sum_.in = in_.data();
  sum_.out = out_.data();
  sum_.count *= words_;
  sum_.counts = counts_;
}

void WideAverage::Narrow() const {
  WithIntegerType(call_.dtype, [&](auto value) {
    for (size_t i = 0; i < out_.size() / words_; ++i) {
      const IntegerAverage all{words_ == 2 ? out_[2 * i] : 0, out_[(i + 1) * words_ - 1]};
      value = static_cast<decltype(value)>(all.Result(size_));
      std::memcpy(call_.out_bytes() + i * sizeof(value), &value, sizeof(value));
    }
  });
}

}  // namespace fusecomm::hierarchical
