// Times and checks one collective at one size, as nccl-tests does.
#pragma once

#include <memory>
#include <optional>

#include "comm/core/dtype.h"
#include "tools/measure/benchmark_group.h"
#include "tools/measure/collective_cases.h"
#include "tools/measure/pattern.h"

namespace fusecomm::tools {

struct BenchSetting {
  CaseMaker make = nullptr;
  DType dtype = DType::kFloat32;
  Op op = Op::kSum;
  int root = 0;
  size_t max_bytes = 0;
  int warmups = 1;
  int iterations = 20;
  int aggregated = 1;  // Calls in flight at once.
  int checks = 1;
  int average = 1;  // Of the ranks' times: 0 the first, 1 the mean, 2 the least, 3 the most.
  fusecomm_memory memory = FUSECOMM_HOST;
  bool bucket_memory = false;

  // Uneven parts take up to half as much again.
  size_t buffer_bytes() const { return (max_bytes + max_bytes / 2 + 64) / 64 * 64; }
};

struct BenchTiming {
  double time_us;
  double algbw_gbs;
  double busbw_gbs;
  std::optional<size_t> wrong;  // Elements, on all ranks together; nothing if unchecked.
};

struct BenchRow {
  CollectiveCase test_case;
  size_t bytes;
  BenchTiming out_of_place;
  std::optional<BenchTiming> in_place;
};

class BenchRun {
 public:
  BenchRun(const BenchmarkGroup& group, const BenchSetting& setting);

  BenchRow Measure(size_t bytes);

 private:
  BenchTiming Measure(const CollectiveCase& test_case, std::byte* in, std::byte* out);
  void Repeat(const CollectiveCase& test_case, const std::byte* in, std::byte* out,
              int times) const;
  size_t CountWrong(const CollectiveCase& test_case, const std::byte* out, size_t phase);

  const BenchmarkGroup& group_;
  BenchSetting setting_;
  fusecomm_call_options options_;
  std::shared_ptr<std::byte> buffers_;
  Pattern own_;
  Pattern stale_;  // What `out` holds before a checked call.
  std::optional<Pattern> reduced_;
};

}  // namespace fusecomm::tools
