// Whether a communicator has failed, and why.
#pragma once

#include "absl/status/status.h"
#include "comm/core/task.h"

namespace fusecomm {

class Health {
 public:
  bool ok() const { return status_.ok(); }
  const absl::Status& status() const { return status_; }

  // The first failure is the cause; later ones are its symptoms.
  void Fail(const absl::Status& failure) { status_.Update(failure); }

  // For tasks: `co_await health.Halt(failure)` never goes on.
  auto Halt(const absl::Status& failure) {
    Fail(failure);
    return Until([] { return false; });
  }

 private:
  absl::Status status_;
};

}  // namespace fusecomm
