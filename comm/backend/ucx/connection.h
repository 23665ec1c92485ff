// A worker's connection to one peer. UCX gives up on a peer at the first network error, and what
// was in flight is then lost. So nothing is sent until the connection is known to work, and until
// then it can be tried again.
#pragma once

#include <optional>
#include <string>

#include "comm/backend/ucx/api.h"
#include "comm/os/clock.h"

namespace fusecomm::ucx {

class Connection {
 public:
  Connection(const Api& api, std::string_view address, std::string_view whereabouts)
      : api_(api), address_(address), whereabouts_(whereabouts) {}

  // From the first call of Advance() on, it must not move. Returns whether it is settled: open, or
  // lost. May take a moment.
  bool Advance(ucp_worker_h worker);
  bool is_used() const { return is_used_; }
  bool is_settled() const { return is_open_ || lost_at_; }
  ucp_ep_h endpoint() const { return endpoint_; }

  void NoteError(ucs_status_t status);
  std::optional<Time> lost_at() const { return lost_at_; }
  // Whether the peer is lost, and not just out of reach. May take a moment.
  bool IsDead() const;
  // Such as "cannot be reached (UCX: ...)". Empty if nothing is wrong, or if the peer is dead.
  std::string DescribeFault() const;

  // Needs nothing from the peer. The worker must make progress before it is destroyed.
  void Close();

 private:
  void Try(ucp_worker_h worker);

  const Api& api_;
  std::string address_;
  std::string whereabouts_;
  ucp_ep_h endpoint_ = nullptr;
  void* proof_ = nullptr;  // A flush, which ends once the peer has answered.
  bool is_used_ = false;
  bool is_open_ = false;
  bool attempt_failed_ = false;
  ucs_status_t error_ = UCS_OK;
  Time next_attempt_;
  std::optional<Time> lost_at_;
};

}  // namespace fusecomm::ucx
