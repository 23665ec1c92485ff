// What a rank remembers of a communicator's operations, for those who look into a stall: the last
// calls, counters, the log and the trace. Needs the engine's lock.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "comm/backend/operation.h"
#include "comm/core/settings.h"

namespace fusecomm {

struct Counters {
  uint64_t collectives = 0;
  uint64_t collective_bytes = 0;
  uint64_t messages = 0;
  uint64_t message_bytes = 0;
  uint64_t fused_collectives = 0;
  uint64_t fused_tensors = 0;
  std::vector<Duration> waited_for;  // By rank, as far as health checks saw it.
};

class FlightRecorder {
 public:
  FlightRecorder(int rank, int size, const Settings& settings)
      : rank_(rank), settings_(settings), counters_{.waited_for = std::vector<Duration>(size)} {}

  int size() const { return static_cast<int>(counters_.waited_for.size()); }
  const Counters& counters() const { return counters_; }

  void Started(Operation& operation);
  void Ended(const Operation& operation, bool succeeded) {
    Entry& entry = ring_[operation.serial % ring_.size()];
    if (entry.serial == operation.serial) entry.outcome = succeeded ? "done" : "failed";
    if (settings_.tracer != nullptr) [[unlikely]]
      Trace(operation);
  }
  void Waited(int peer, Duration time) { counters_.waited_for[peer] += time; }
  void Failed(const absl::Status& failure) const;
  void Log(LogLevel level, std::string_view message) const { settings_.Log(level, rank_, message); }

  // One line a call, oldest first.
  std::string Dump() const;
  // Where ranks have lost step, what came before is the clue.
  absl::Status WithLastCollectives(const absl::Status& failure) const;

 private:
  struct Entry {
    uint64_t serial = 0;
    uint64_t sequence = 0;  // 0 for a batch of messages.
    size_t count = 0;
    const char* outcome = "";
    Collective collective{};
    DType dtype{};
    Op op{};
    bool on_device = false;
    Message first_message;
    size_t messages = 0;
    std::array<char, 32> label{};

    std::string Describe() const;
  };

  void Trace(const Operation& operation) const;

  const int rank_;
  const Settings& settings_;
  Counters counters_;
  uint64_t serial_ = 0;
  std::array<Entry, 64> ring_;
};

}  // namespace fusecomm
