// File descriptors: ownership and waiting.
#pragma once

#include <poll.h>
#include <unistd.h>

#include <span>
#include <utility>

#include "comm/os/clock.h"
#include "comm/os/status.h"

namespace fusecomm {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (valid()) close(fd_);
  }

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Whether any of `watched` became ready before `deadline`. Signals do not cut the wait short.
bool PollUntil(std::span<pollfd> watched, Time deadline);

bool WaitUntilReady(int fd, short events, Time deadline);

// Fails unless this process can open `count` more. For libraries that crash or mislead instead.
absl::Status CheckSpareDescriptors(int count);

}  // namespace fusecomm
