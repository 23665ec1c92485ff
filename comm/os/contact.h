// How the processes of one host wake each other, and notice each other's end.
#pragma once

#include "comm/os/descriptor.h"
#include "comm/os/status.h"

namespace fusecomm {

struct Contact {
  Descriptor doorbell;  // Readable once rung.
  Descriptor liveness;  // Readable once the process has ended.
  Descriptor lifeline;  // Only in the owner, and only where `liveness` is a pipe: its other end.

  static absl::StatusOr<Contact> ForThisProcess();

  void Ring() const;
  void Silence() const;
};

}  // namespace fusecomm
