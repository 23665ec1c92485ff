// All that watches a communicator's operations: the watchdog, the flight recorder, the counters,
// the log, the trace and the status board.
#pragma once

#include "comm/monitor/flight_recorder.h"
#include "comm/monitor/status_board.h"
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
  std::atomic<bool> expects_abort = false;  // It is then no news for the log.

  // Before the first operation.
  void Connect(std::unique_ptr<StatusBoard> board) {
    board_ = std::move(board);
    recorder_.emplace(board_->calls());
  }
  StatusBoard& board() const { return *board_; }

  Counters counters() const;
  std::string LastCalls() const;

  // ---- These need the engine's lock. ----

  // The communicator's failure, if it should fail now. The first queue is the host's.
  absl::Status CheckHealth(Time now, std::span<const Pending* const> all,
                           FailureDetector& detector);
  void Started(Operation& operation) {
    recorder_->Started(operation, engine_.CountCall());
    counters_.Add(operation);
    if (tracer_ != nullptr) [[unlikely]]
      operation.started = Now();
  }
  void Ended(const Operation& operation, bool succeeded) {
    recorder_->Ended(operation, succeeded);
    if (tracer_ != nullptr) [[unlikely]]
      Trace(operation);
  }
  // `reason` is OK if the rank is done.
  void Left(const absl::Status& reason) const;
  const FlightRecorder& recorder() const { return *recorder_; }

 private:
  void Trace(const Operation& operation) const;

  Engine& engine_;
  Tracer* const tracer_;
  std::unique_ptr<StatusBoard> board_;
  std::optional<FlightRecorder> recorder_;
  Counters counters_;
  Watchdog watchdog_;
};

}  // namespace fusecomm
