#include "comm/os/process_handles.h"

#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

namespace fusecomm {
namespace {

constexpr int kPidfdOpen = 434;  // SYS_pidfd_open, which older kernel headers lack.

}  // namespace

absl::StatusOr<ProcessHandles> ProcessHandles::ForThisProcess() {
  ProcessHandles handles{.doorbell = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))};
  if (!handles.doorbell.valid()) return ErrnoError("create an event descriptor");
  // A process descriptor is better than a socket, which a child of a raw clone() keeps open.
  handles.liveness = Descriptor(static_cast<int>(syscall(kPidfdOpen, getpid(), 0)));
  if (!handles.liveness.valid()) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
      return ErrnoError("open a socket");
    handles.liveness = Descriptor(ends[0]);
    handles.liveness_writer = PrivateSocket(Descriptor(ends[1]));
  }
  return handles;
}

void ProcessHandles::Ring() const { eventfd_write(doorbell.get(), 1); }

void ProcessHandles::ClearDoorbell() const {
  eventfd_t rings = 0;
  eventfd_read(doorbell.get(), &rings);
}

}  // namespace fusecomm
