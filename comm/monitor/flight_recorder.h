// The last operations of a communicator, for those who look into a stall.
#pragma once

#include <array>
#include <string>

#include "comm/backend/operation.h"

namespace fusecomm {

// Plain data, since other processes read it.
struct CallLog {
  enum class Outcome : uint8_t { kPending, kDone, kFailed };
  struct Entry {
    uint64_t serial = 0;    // 0 if there is none.
    uint64_t order = 0;     // Among the calls on all of this rank's communicators.
    uint64_t sequence = 0;  // 0 for a batch of messages.
    size_t count = 0;
    Outcome outcome{};
    Collective collective{};
    DType dtype{};
    Op op{};
    MemoryKind memory{};
    Message message;  // The first of a batch.
    size_t messages = 0;
    std::array<char, 32> label{};

    std::string Describe() const;
  };
  // The oldest pending call of a queue, which the ring may have lost.
  struct Stall {
    Entry call;  // Its message is the first that is not done.
    Time since;
  };

  uint64_t collectives = 0;  // That have started.
  std::array<Entry, 64> ring;
  std::array<Stall, 2 * kMemoryKinds.size()> stalls;
};

class FlightRecorder {
 public:
  explicit FlightRecorder(CallLog& log) : log_(log) {}

  void Started(Operation& operation, uint64_t order);
  // It is the oldest pending collective, or batch of messages, on its kind of memory.
  void Stalls(const Operation& operation, Time since);
  void Ended(const Operation& operation, bool succeeded) {
    CallLog::Entry& entry = log_.ring[operation.serial % log_.ring.size()];
    if (entry.serial == operation.serial)
      entry.outcome = succeeded ? CallLog::Outcome::kDone : CallLog::Outcome::kFailed;
    if (operation.deadline && StallOf(operation).call.serial == operation.serial) [[unlikely]]
      StallOf(operation).call.serial = 0;
  }

  // One line a call, oldest first.
  std::string Dump() const;
  // Where ranks have lost step, what came before is the clue.
  absl::Status WithLastCollectives(const absl::Status& failure) const;

 private:
  CallLog::Stall& StallOf(const Operation& operation) const {
    return log_.stalls[2 * static_cast<size_t>(operation.options->location.memory) +
                       (operation.call != nullptr ? 1 : 0)];
  }

  uint64_t serial_ = 0;
  CallLog& log_;
};

}  // namespace fusecomm
