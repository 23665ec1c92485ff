#include "tools/measure/overlap.h"

#include "comm/os/clock.h"

namespace fusecomm::tools {
namespace {

// A fixed amount of work. Spinning until a deadline would count the time as hidden even while the
// progress thread has taken this core.
void Compute(size_t steps) {
  volatile double value = 1;
  for (size_t i = 0; i < steps; ++i) value = value * 0.5 + 1;
}

}  // namespace

Overlap MeasureOverlap(const BenchmarkGroup& group, int iterations,
                       const std::function<fusecomm_status(fusecomm_request**)>& start) {
  const auto microseconds = [&](int times, const auto& body) {
    group.Barrier();
    const Time began = Now();
    for (int i = 0; i < times; ++i) body();
    return group.Combine(ToSeconds(Now() - began) * 1e6 / times, FUSECOMM_AVG);
  };
  const auto call_around = [&](size_t steps) {
    fusecomm_request* request = nullptr;
    cpp::Check(start(&request));
    Compute(steps);
    cpp::Check(fusecomm_wait(request));
  };
  constexpr size_t kTrialSteps = 20'000;
  call_around(0);  // The first such call may start the progress thread.
  const double call_us = microseconds(iterations, [&] { call_around(0); });
  const auto steps =
      static_cast<size_t>(kTrialSteps * call_us / microseconds(5, [] { Compute(kTrialSteps); }));
  return {.call_us = call_us,
          .compute_us = microseconds(iterations, [&] { Compute(steps); }),
          .both_us = microseconds(iterations, [&] { call_around(steps); })};
}

}  // namespace fusecomm::tools
