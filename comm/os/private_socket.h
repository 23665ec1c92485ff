// Keeps a forked child from holding its parent's connections open, which would hide the parent's
// death from its peers.
#pragma once

#include "comm/os/descriptor.h"

namespace fusecomm {

// A socket that no forked child holds.
class PrivateSocket {
 public:
  PrivateSocket() = default;
  explicit PrivateSocket(Descriptor socket);
  PrivateSocket(PrivateSocket&&) noexcept = default;
  PrivateSocket& operator=(PrivateSocket&&) noexcept = default;
  ~PrivateSocket();

  const Descriptor& descriptor() const { return socket_; }
  int fd() const { return socket_.get(); }
  bool valid() const { return socket_.valid(); }

 private:
  Descriptor socket_;
};

}  // namespace fusecomm
