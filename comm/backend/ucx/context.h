// UCX's view of this machine's devices, shared by a rank's communicators.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/backend/ucx/api.h"

namespace fusecomm::ucx {

// UCX may abort the process if it runs out of descriptors or address space while it starts.
absl::Status CheckResourcesToStart();
// Later, it reports that as a broken connection, or stalls.
absl::Status CheckResourcesToGoOn();

// A tag is the sender's rank in the low bits and a channel above them.
inline constexpr int kSenderBits = 24;
inline constexpr ucp_tag_t kSenderMask = (ucp_tag_t{1} << kSenderBits) - 1;

// The most that the collectives send as one message. Over TCP it fits one segment, and so needs no
// handshake.
inline constexpr size_t kMessageBytes = size_t{256} << 10;

// Ranks must agree on these: a segment that is larger than its receiver's crashes that.
std::string SegmentSizes();

class Context {
 public:
  // Honours the user's settings, and sets better defaults where there are none.
  static absl::StatusOr<std::shared_ptr<const Context>> Create();

  Context(const Api& api, ucp_context_h handle) : api_(api), handle_(handle) {}
  Context(const Context&) = delete;
  ~Context() { api_.ucp_cleanup(handle_); }

  const Api& api() const { return api_; }
  ucp_context_h handle() const { return handle_; }

  // Such as "tcp/eth0" and "rc_mlx5/mlx5_0:1".
  std::vector<std::string> Transports() const;

 private:
  const Api& api_;
  ucp_context_h handle_;
};

}  // namespace fusecomm::ucx
