// Keeps a forked child from holding its parent's connections open, which would hide the parent's
// death from other hosts.
#pragma once

#include <vector>

namespace fusecomm {

// This process's listening sockets, in ascending order.
std::vector<int> ListeningSockets();

// While it lives, a child closes these sockets, and all that the epoll descriptors among them
// watch. UCX has no other way to tell which sockets are a worker's.
class ForkGuard {
 public:
  explicit ForkGuard(std::vector<int> descriptors);
  ForkGuard(const ForkGuard&) = delete;
  ~ForkGuard();

 private:
  std::vector<int> descriptors_;
};

}  // namespace fusecomm
