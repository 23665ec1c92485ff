#include "tools/ranks/bench_run.h"

#include <array>

#include "comm/os/clock.h"
#include "tools/ranks/buffers.h"

namespace fusecomm::tools {

BenchRun::BenchRun(const Team& team, const BenchSetting& setting)
    : team_(team),
      setting_(setting),
      options_{.struct_size = sizeof(options_), .memory = setting.memory},
      buffers_(AllocateBuffer(team.comm(), 2 * setting.buffer_bytes(), setting.memory,
                              setting.bucket_memory)),
      own_(Pattern::OfRank(setting.dtype, setting.op, team.rank())),
      stale_(Pattern::OfRank(setting.dtype, Op::kSum, -1)) {}

BenchRow BenchRun::Measure(size_t bytes) {
  const size_t element = ElementBytes(setting_.dtype);
  const ExerciseSetting exercise_setting{team_.comm(),
                                         team_.rank(),
                                         team_.size(),
                                         setting_.root,
                                         static_cast<fusecomm_dtype>(setting_.dtype),
                                         static_cast<fusecomm_op>(setting_.op),
                                         setting_.memory == FUSECOMM_HOST ? nullptr : &options_};
  BenchRow row{.exercise = setting_.make(exercise_setting, bytes / element)};
  row.bytes = row.exercise.total_count * element;
  std::byte* const first = buffers_.get();
  row.out_of_place = Measure(row.exercise, first, first + setting_.buffer_bytes());
  if (const auto& offsets = row.exercise.in_place) {
    row.in_place =
        Measure(row.exercise, first + offsets->first * element, first + offsets->second * element);
  }
  return row;
}

void BenchRun::Repeat(const Exercise& exercise, const std::byte* in, std::byte* out,
                      int times) const {
  // On a device, as in nccl-tests, all calls are enqueued before the first is waited for.
  const bool on_device = setting_.memory == FUSECOMM_DEVICE;
  std::vector<fusecomm_request*> requests(static_cast<size_t>(setting_.aggregated) *
                                          (on_device ? times : 1));
  for (int turn = 0; turn < (on_device ? 1 : times); ++turn) {
    if (requests.size() == 1) {
      cpp::Check(exercise.call(in, out, nullptr));
      continue;
    }
    for (fusecomm_request*& request : requests) cpp::Check(exercise.call(in, out, &request));
    cpp::Check(fusecomm_wait_all(requests.data(), requests.size()));
  }
}

BenchTiming BenchRun::Measure(const Exercise& exercise, std::byte* in, std::byte* out) {
  const auto fill = [&](size_t phase) {
    stale_.Write(setting_.memory, out, 0, exercise.out_count);
    own_.Write(setting_.memory, in, phase, exercise.in_count);
  };
  fill(0);
  Repeat(exercise, in, out, setting_.warmups);
  team_.Barrier();
  const Time start = Now();
  Repeat(exercise, in, out, setting_.iterations);
  double seconds = ToSeconds(Now() - start) / setting_.iterations / setting_.aggregated;
  if (setting_.average == 0 && !team_.is_first()) seconds = 0;
  constexpr std::array<fusecomm_op, 4> kAverages = {FUSECOMM_SUM, FUSECOMM_AVG, FUSECOMM_MIN,
                                                    FUSECOMM_MAX};
  seconds = team_.Combine(seconds, kAverages[setting_.average]);

  const double algbw =
      static_cast<double>(exercise.total_count * ElementBytes(setting_.dtype)) / seconds / 1e9;
  BenchTiming timing{
      .time_us = seconds * 1e6, .algbw_gbs = algbw, .busbw_gbs = algbw * exercise.bus_factor};
  size_t wrong = 0;
  for (int check = 1; check <= setting_.checks; ++check) {
    fill(check);
    cpp::Check(exercise.call(in, out, nullptr));
    wrong += CountWrong(exercise, out, check);
  }
  if (setting_.checks > 0)
    timing.wrong = static_cast<size_t>(team_.Combine(static_cast<double>(wrong), FUSECOMM_SUM));
  return timing;
}

size_t BenchRun::CountWrong(const Exercise& exercise, const std::byte* out, size_t phase) {
  size_t wrong = 0;
  for (const Exercise::Stretch& stretch : exercise.expected) {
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
      reduced_ = Pattern::OfReduction(setting_.dtype, setting_.op, team_.size(), setting_.dtype);
    compare(*reduced_);
  }
  return wrong;
}

}  // namespace fusecomm::tools
