#include "tools/measure/bench_run.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "comm/os/clock.h"
#include "tools/measure/buffers.h"

namespace fusecomm::tools {
namespace {

constexpr size_t kMostSamples = 1'000'000;

std::shared_ptr<std::byte> Allocate(const BenchmarkGroup& group, const BenchSetting& setting,
                                    size_t offset) {
  return AllocateBufferAt(offset + setting.skipped_elements * ElementBytes(setting.dtype),
                          group.comm(), setting.buffer_bytes(), setting.memory,
                          setting.bucket_memory);
}

}  // namespace

Percentiles Percentiles::Of(std::vector<double> samples) {
  std::ranges::sort(samples);
  const size_t count = samples.size();
  const double mean = std::reduce(samples.begin(), samples.end()) / static_cast<double>(count);
  double squares = 0;
  for (const double sample : samples) squares += (sample - mean) * (sample - mean);
  return {.least = samples.front(),
          .median = std::midpoint(samples[(count - 1) / 2], samples[count / 2]),
          .p99 = samples[(99 * count + 99) / 100 - 1],  // The nearest rank, as in nccl-tests.
          .most = samples.back(),
          .variation = std::sqrt(squares / static_cast<double>(count)) / mean};
}

BenchRun::BenchRun(const BenchmarkGroup& group, const BenchSetting& setting)
    : group_(group),
      setting_(setting),
      options_{.struct_size = sizeof(options_), .memory = setting.memory},
      in_(Allocate(group, setting, setting.in_offset)),
      out_(Allocate(group, setting, setting.out_offset)),
      own_(Pattern::OfRank(setting.dtype, setting.op, group.rank())),
      stale_(Pattern::OfRank(setting.dtype, Op::kSum, -1)) {}

BenchRow BenchRun::Measure(size_t bytes) {
  const size_t element = ElementBytes(setting_.dtype);
  const CaseSetting case_setting{group_.comm(),
                                 group_.rank(),
                                 group_.size(),
                                 setting_.root,
                                 static_cast<fusecomm_dtype>(setting_.dtype),
                                 static_cast<fusecomm_op>(setting_.op),
                                 setting_.memory == FUSECOMM_HOST ? nullptr : &options_,
                                 setting_.window};
  BenchRow row{.test_case = setting_.make(case_setting, bytes / element)};
  const CollectiveCase& test_case = row.test_case;
  row.bytes = test_case.total_count * element;
  row.type = Name(setting_.dtype);
  row.redop = test_case.reduces ? Name(setting_.op) : "none";
  row.root = test_case.has_root ? setting_.root : -1;
  row.out_of_place = Measure(test_case, in_.get(), out_.get());
  if (setting_.measures_overlap) {
    row.overlap = MeasureOverlap(group_, setting_.iterations, [&](fusecomm_request** request) {
      return test_case.call(in_.get(), out_.get(), request);
    });
  }
  if (const auto& offsets = test_case.in_place) {
    row.in_place = Measure(test_case, in_.get() + offsets->first * element,
                           in_.get() + offsets->second * element);
  }
  return row;
}

BenchRun::Times BenchRun::Repeat(const CollectiveCase& test_case, const std::byte* in,
                                 std::byte* out, int times) const {
  const int blocking = setting_.blocking;
  // On a device, as in nccl-tests, all calls are enqueued before the first is waited for.
  const bool waits_only_at_end = setting_.memory == FUSECOMM_DEVICE &&
                                 blocking == kWaitAfterIteration && !setting_.wants_percentiles;
  const bool calls_block =
      blocking == kBarrierAfterCall || blocking == kWaitAfterCall ||
      (setting_.aggregated == 1 && !waits_only_at_end && !setting_.times_only_starting);
  std::vector<fusecomm_request*> requests;
  Times result;
  result.iterations.reserve(std::min<size_t>(times, kMostSamples));
  Time start = Now();
  for (int iteration = 0; iteration < times; ++iteration) {
    for (int call = 0; call < setting_.aggregated; ++call) {
      cpp::Check(test_case.call(in, out, calls_block ? nullptr : &requests.emplace_back()));
      if (blocking == kBarrierAfterCall) group_.Barrier();
    }
    const Time started = setting_.times_only_starting ? Now() : start;
    if (!calls_block && (!waits_only_at_end || iteration == times - 1)) {
      cpp::Check(fusecomm_wait_all(requests.data(), requests.size()));
      requests.clear();
    }
    const Time end = Now();
    const double seconds = ToSeconds((setting_.times_only_starting ? started : end) - start);
    result.total += seconds;
    if (!waits_only_at_end && iteration >= setting_.skipped &&
        result.iterations.size() < kMostSamples)
      result.iterations.push_back(seconds);
    start = end;
    if (blocking == kUntimedBarrierAfterIteration) {
      group_.Barrier();
      start = Now();
    }
  }
  return result;
}

std::vector<double> BenchRun::Averaged(std::vector<double> values) const {
  if (setting_.average == 0 && !group_.is_first()) std::ranges::fill(values, 0);
  constexpr std::array<fusecomm_op, 4> kAverages = {FUSECOMM_SUM, FUSECOMM_AVG, FUSECOMM_MIN,
                                                    FUSECOMM_MAX};
  cpp::Check(fusecomm_all_reduce(group_.comm(), values.data(), values.data(), values.size(),
                                 FUSECOMM_FLOAT64, kAverages[setting_.average], nullptr, nullptr));
  return values;
}

BenchTiming BenchRun::Measure(const CollectiveCase& test_case, std::byte* in, std::byte* out) {
  const auto fill = [&](size_t phase) {
    stale_.Write(setting_.memory, out, 0, test_case.out_count);
    own_.Write(setting_.memory, in, phase, test_case.in_count);
  };
  fill(0);
  Repeat(test_case, in, out, setting_.warmups);
  group_.Barrier();
  Times times = Repeat(test_case, in, out, setting_.iterations);

  const double to_microseconds = 1e6 / setting_.aggregated / test_case.transfers;
  const double time_us = Averaged({times.total})[0] / setting_.iterations * to_microseconds;
  const double algbw =
      static_cast<double>(test_case.total_count * ElementBytes(setting_.dtype)) / time_us / 1e3;
  BenchTiming timing{
      .time_us = time_us, .algbw_gbs = algbw, .busbw_gbs = algbw * test_case.bus_factor};
  for (double& each : times.iterations) each *= to_microseconds;
  if (!times.iterations.empty())
    timing.percentiles = Percentiles::Of(Averaged(std::move(times.iterations)));
  size_t wrong = 0;
  for (int check = 1; check <= setting_.checks; ++check) {
    fill(check);
    cpp::Check(test_case.call(in, out, nullptr));
    wrong += CountWrong(test_case, out, check);
  }
  if (setting_.checks > 0)
    timing.wrong = static_cast<size_t>(group_.Combine(static_cast<double>(wrong), FUSECOMM_SUM));
  return timing;
}

size_t BenchRun::CountWrong(const CollectiveCase& test_case, const std::byte* out, size_t phase) {
  size_t wrong = 0;
  for (const CollectiveCase::Stretch& stretch : test_case.expected) {
    const auto compare = [&](const Pattern& pattern) {
      wrong += pattern.CountWrong(setting_.memory,
                                  out + stretch.out_offset * ElementBytes(setting_.dtype),
                                  phase + stretch.in_offset, stretch.count);
    };
    if (stretch.source) {
      compare(Pattern::OfRank(setting_.dtype, setting_.op, *stretch.source));
      continue;
    }
    if (!reduced_)
      reduced_ = Pattern::OfReduction(setting_.dtype, setting_.op, group_.size(), setting_.dtype);
    compare(*reduced_);
  }
  return wrong;
}

}  // namespace fusecomm::tools
