// Times and checks one collective at one size, as nccl-tests does.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "comm/core/dtype.h"
#include "tools/measure/benchmark_group.h"
#include "tools/measure/collective_cases.h"
#include "tools/measure/overlap.h"
#include "tools/measure/pattern.h"

namespace fusecomm::tools {

// nccl-tests' -z.
enum Blocking : int {
  kWaitAfterIteration,
  kBarrierAfterCall,
  kWaitAfterCall,
  kUntimedBarrierAfterIteration,
};

struct BenchSetting {
  CaseMaker make = nullptr;
  DType dtype = DType::kFloat32;
  Op op = Op::kSum;
  int root = 0;
  int window = 64;
  size_t max_bytes = 0;
  int warmups = 1;
  int iterations = 20;
  int aggregated = 1;  // Calls in an iteration.
  int skipped = 0;     // Iterations that the percentiles leave out.
  int checks = 1;
  int average = 1;  // Of the ranks' times: 0 the first, 1 the mean, 2 the least, 3 the most.
  int blocking = kWaitAfterIteration;
  bool wants_percentiles = false;  // On a device they cost a wait after each iteration.
  bool times_only_starting = false;
  bool measures_overlap = false;
  fusecomm_memory memory = FUSECOMM_HOST;
  bool bucket_memory = false;
  // Bytes from the start of a page, and then elements.
  size_t in_offset = 0;
  size_t out_offset = 0;
  int skipped_elements = 0;

  // Uneven parts take up to half as much again.
  size_t buffer_bytes() const { return (max_bytes + max_bytes / 2 + 64) / 64 * 64; }
};

// Of the iterations' times, in microseconds for one call.
struct Percentiles {
  static Percentiles Of(std::vector<double> samples);

  double least;
  double median;
  double p99;
  double most;
  double variation;  // The standard deviation over the mean.
};

struct BenchTiming {
  double time_us;
  double algbw_gbs;
  double busbw_gbs;
  std::optional<Percentiles> percentiles;
  std::optional<size_t> wrong;  // Elements, on all ranks together; nothing if unchecked.
};

struct BenchRow {
  CollectiveCase test_case;
  size_t bytes;
  std::string_view type;
  std::string_view redop;
  int root;  // Or -1.
  BenchTiming out_of_place;
  std::optional<BenchTiming> in_place;
  std::optional<Overlap> overlap;

  size_t wrong() const {
    return out_of_place.wrong.value_or(0) + (in_place ? in_place->wrong.value_or(0) : 0);
  }
};

class BenchRun {
 public:
  BenchRun(const BenchmarkGroup& group, const BenchSetting& setting);

  BenchRow Measure(size_t bytes);

 private:
  // Seconds on this rank.
  struct Times {
    double total = 0;
    std::vector<double> iterations;
  };

  BenchTiming Measure(const CollectiveCase& test_case, std::byte* in, std::byte* out);
  Times Repeat(const CollectiveCase& test_case, const std::byte* in, std::byte* out,
               int times) const;
  std::vector<double> Averaged(std::vector<double> values) const;
  size_t CountWrong(const CollectiveCase& test_case, const std::byte* out, size_t phase);

  const BenchmarkGroup& group_;
  BenchSetting setting_;
  fusecomm_call_options options_;
  std::shared_ptr<std::byte> in_;
  std::shared_ptr<std::byte> out_;
  Pattern own_;
  Pattern stale_;  // What `out` holds before a checked call.
  std::optional<Pattern> reduced_;
};

}  // namespace fusecomm::tools
