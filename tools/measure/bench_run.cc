#include "tools/measure/bench_run.h"

#include <array>

#include "comm/os/clock.h"
#include "tools/measure/buffers.h"

namespace fusecomm::tools {

BenchRun::BenchRun(const BenchmarkGroup& group, const BenchSetting& setting)
    : group_(group),
      setting_(setting),
      options_{.struct_size = sizeof(options_), .memory = setting.memory},
      buffers_(AllocateBuffer(group.comm(), 2 * setting.buffer_bytes(), setting.memory,
                              setting.bucket_memory)),
      own_(Pattern::OfRank(setting.dtype, setting.op, group.rank())),
      stale_(Pattern::OfRank(setting.dtype, Op::kSum, -1)) {}

BenchRow BenchRun::Measure(size_t bytes) {
  const size_t element = ElementBytes(setting_.dtype);
  const CaseSetting exercise_setting{group_.comm(),
                                     group_.rank(),
                                     group_.size(),
                                     setting_.root,
                                     static_cast<fusecomm_dtype>(setting_.dtype),
                                     static_cast<fusecomm_op>(setting_.op),
                                     setting_.memory == FUSECOMM_HOST ? nullptr : &options_};
  BenchRow row{.test_case = setting_.make(exercise_setting, bytes / element)};
  row.bytes = row.test_case.total_count * element;
  std::byte* const first = buffers_.get();
  row.out_of_place = Measure(row.test_case, first, first + setting_.buffer_bytes());
  if (const auto& offsets = row.test_case.in_place) {
    row.in_place =
        Measure(row.test_case, first + offsets->first * element, first + offsets->second * element);
  }
  return row;
}

void BenchRun::Repeat(const CollectiveCase& test_case, const std::byte* in, std::byte* out,
                      int times) const {
  // On a device, as in nccl-tests, all calls are enqueued before the first is waited for.
  const bool on_device = setting_.memory == FUSECOMM_DEVICE;
  std::vector<fusecomm_request*> requests(static_cast<size_t>(setting_.aggregated) *
                                          (on_device ? times : 1));
  for (int turn = 0; turn < (on_device ? 1 : times); ++turn) {
    if (requests.size() == 1) {
      cpp::Check(test_case.call(in, out, nullptr));
      continue;
    }
    for (fusecomm_request*& request : requests) cpp::Check(test_case.call(in, out, &request));
    cpp::Check(fusecomm_wait_all(requests.data(), requests.size()));
  }
}

BenchTiming BenchRun::Measure(const CollectiveCase& test_case, std::byte* in, std::byte* out) {
  const auto fill = [&](size_t phase) {
    stale_.Write(setting_.memory, out, 0, test_case.out_count);
    own_.Write(setting_.memory, in, phase, test_case.in_count);
  };
  fill(0);
  Repeat(test_case, in, out, setting_.warmups);
  group_.Barrier();
  const Time start = Now();
  Repeat(test_case, in, out, setting_.iterations);
  double seconds = ToSeconds(Now() - start) / setting_.iterations / setting_.aggregated;
  if (setting_.average == 0 && !group_.is_first()) seconds = 0;
  constexpr std::array<fusecomm_op, 4> kAverages = {FUSECOMM_SUM, FUSECOMM_AVG, FUSECOMM_MIN,
                                                    FUSECOMM_MAX};
  seconds = group_.Combine(seconds, kAverages[setting_.average]);

  const double algbw =
      static_cast<double>(test_case.total_count * ElementBytes(setting_.dtype)) / seconds / 1e9;
  BenchTiming timing{
      .time_us = seconds * 1e6, .algbw_gbs = algbw, .busbw_gbs = algbw * test_case.bus_factor};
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
