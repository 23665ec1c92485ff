// Whether a communicator has failed, and why; and the ways in which a rank can leave it.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "comm/core/task.h"

namespace fusecomm {

enum class Departure : uint8_t {
  kNone,
  kClosed,    // It destroyed the communicator.
  kVanished,  // Its process ended, or the connection to it broke.
};

// "rank 2 is gone ...", for a departure other than kNone.
std::string DescribeDeparture(int rank, Departure departure);

class Health {
 public:
  bool ok() const { return status_.ok(); }
  const absl::Status& status() const { return status_; }

  // The first failure is the cause; later ones are its symptoms.
  void Fail(const absl::Status& failure) { status_.Update(failure); }
  // The first failure has turned out to be a symptom of `cause`, unless that is OK.
  void Attribute(const absl::Status& cause) {
    if (!cause.ok())
      status_ = {cause.code(), absl::StrCat(cause.message(), "; then ", status_.message())};
  }

  // For tasks: `co_await health.Halt(failure)` never goes on.
  auto Halt(const absl::Status& failure) {
    Fail(failure);
    return Until([] { return false; });
  }

 private:
  absl::Status status_;
};

}  // namespace fusecomm
