// The last operations of a communicator, for those who look into a stall.
#pragma once

#include <array>
#include <string>

#include "comm/backend/operation.h"

namespace fusecomm {

class FlightRecorder {
 public:
  void Started(Operation& operation);
  void Ended(const Operation& operation, bool succeeded) {
    Entry& entry = ring_[operation.serial % ring_.size()];
    if (entry.serial == operation.serial) entry.outcome = succeeded ? "done" : "failed";
  }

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
    MemoryKind memory{};
    Message first_message;
    size_t messages = 0;
    std::array<char, 32> label{};

    std::string Describe() const;
  };

  uint64_t serial_ = 0;
  std::array<Entry, 64> ring_;
};

}  // namespace fusecomm
