// How the processes of one host wake each other, and notice each other's end.
#pragma once

#include "comm/os/descriptor.h"
#include "comm/os/private_socket.h"
#include "comm/os/status.h"

namespace fusecomm {

struct ProcessHandles {
  Descriptor doorbell;  // Readable once rung.
  Descriptor liveness;  // Readable once the process has ended.
  // Only in the owner, and only where `liveness` is one of a pair of sockets: the other.
  PrivateSocket liveness_writer;

  static absl::StatusOr<ProcessHandles> ForThisProcess();

  void Ring() const;
  void ClearDoorbell() const;
};

}  // namespace fusecomm
