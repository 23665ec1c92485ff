#include "comm/os/descriptor.h"

#include <cerrno>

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

}  // namespace fusecomm
