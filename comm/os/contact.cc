#include "comm/os/contact.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include <array>

namespace fusecomm {

absl::StatusOr<Contact> Contact::ForThisProcess() {
  Contact contact{.doorbell = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))};
  if (!contact.doorbell.valid()) return ErrnoError("create an event descriptor");
  // A process descriptor is better than a pipe, which a forked child would keep open.
  contact.liveness = Descriptor(static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0)));
  if (!contact.liveness.valid()) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) return ErrnoError("create a pipe");
    contact.liveness = Descriptor(ends[0]);
    contact.lifeline = Descriptor(ends[1]);
  }
  return contact;
}

void Contact::Ring() const { eventfd_write(doorbell.get(), 1); }

void Contact::Silence() const {
  eventfd_t rings = 0;
  eventfd_read(doorbell.get(), &rings);
}

}  // namespace fusecomm
