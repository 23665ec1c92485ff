#include "comm/os/descriptor.h"

#include <fcntl.h>
#include <cerrno>
#include <vector>

namespace fusecomm {

bool PollUntil(std::span<pollfd> watched, Time deadline) {
  for (;;) {
    const Time now = Now();
    const std::chrono::nanoseconds left = std::max(deadline, now) - now;
    const timespec timeout{.tv_sec = left.count() / 1'000'000'000,
                           .tv_nsec = left.count() % 1'000'000'000};
    const int ready = ppoll(watched.data(), watched.size(), &timeout, nullptr);
    if (ready >= 0 || errno != EINTR) return ready > 0;
  }
}

bool WaitUntilReady(int fd, short events, Time deadline) {
  pollfd watched{.fd = fd, .events = events};
  return PollUntil({&watched, 1}, deadline);
}

absl::Status CheckSpareDescriptors(int count) {
  std::vector<Descriptor> held;
  while (std::ssize(held) < count) {
    if (held.emplace_back(open("/", O_PATH | O_CLOEXEC)).valid()) continue;
    return ErrnoError(absl::StrCat("open ", count, " more files"));
  }
  return absl::OkStatus();
}

}  // namespace fusecomm
