// All that watches a communicator's operations: the watchdog, the flight recorder, the counters,
// the log and the trace.
#pragma once

#include "comm/monitor/flight_recorder.h"
#include "comm/monitor/tracer.h"
#include "comm/monitor/watchdog.h"
#include "comm/progress/engine.h"

namespace fusecomm {

class Monitor {
 public:
  // `tracer` may be null.
  Monitor(Engine& engine, int size, Duration timeout, Logger logger, Tracer* tracer)
      : log(std::move(logger)),
        engine_(engine),
        tracer_(tracer),
        counters_{.waited_for = std::vector<Duration>(size)},
        watchdog_(log.rank, size, timeout, counters_, log) {}

  const Logger log;

  Counters counters() const;
  std::string LastCalls() const;

  // ---- These need the engine's lock. ----

  Watchdog& watchdog() { return watchdog_; }
  void Started(Operation& operation) {
    recorder_.Started(operation);
    counters_.Add(operation);
    if (tracer_ != nullptr) [[unlikely]]
      operation.started = Now();
  }
  void Ended(const Operation& operation, bool succeeded) {
    recorder_.Ended(operation, succeeded);
    if (tracer_ != nullptr) [[unlikely]]
      Trace(operation);
  }
  void Failed(const absl::Status& failure) const {
    log(LogLevel::kError, failure.message(), ". The last calls here:\n", recorder_.Dump());
  }
  const FlightRecorder& recorder() const { return recorder_; }

 private:
  void Trace(const Operation& operation) const;

  Engine& engine_;
  Tracer* const tracer_;
  FlightRecorder recorder_;
  Counters counters_;
  Watchdog watchdog_;
};

}  // namespace fusecomm
