#include "comm/backend/ucx/connection.h"

#include <utility>

#include "comm/backend/ucx/whereabouts.h"

namespace fusecomm::ucx {

void Connection::Try(ucp_worker_h worker) {
  const ucp_ep_params_t params{
      .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                    UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = reinterpret_cast<const ucp_address_t*>(address_.data()),
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = {
          .cb = [](void* self, ucp_ep_h,
                   ucs_status_t status) { static_cast<Connection*>(self)->NoteError(status); },
          .arg = this}};
  if (const ucs_status_t status = api_.ucp_ep_create(worker, &params, &endpoint_);
      status != UCS_OK) {
    endpoint_ = nullptr;
    return NoteError(status);
  }
  const ucp_request_param_t polled{};
  proof_ = api_.ucp_ep_flush_nbx(endpoint_, &polled);
}

bool Connection::Advance(ucp_worker_h worker) {
  constexpr std::chrono::milliseconds kTimeBetweenAttempts(200);
  is_used_ = true;
  if (endpoint_ == nullptr && Now() >= next_attempt_) Try(worker);
  if (endpoint_ != nullptr && !attempt_failed_) {
    const ucs_status_t status =
        UCS_PTR_IS_PTR(proof_) ? api_.ucp_request_check_status(proof_) : UCS_PTR_STATUS(proof_);
    if (status == UCS_INPROGRESS) return false;
    if (UCS_PTR_IS_PTR(proof_)) api_.ucp_request_free(std::exchange(proof_, nullptr));
    is_open_ = status == UCS_OK;
    if (is_open_) error_ = UCS_OK;
    if (!is_open_) NoteError(status);
  }
  if (attempt_failed_) {
    Close();
    attempt_failed_ = false;
    if (error_ == UCS_ERR_NO_MEMORY || !MayComeWithinReach(whereabouts_)) lost_at_ = Now();
    next_attempt_ = Now() + kTimeBetweenAttempts;
  }
  return is_settled();
}

void Connection::NoteError(ucs_status_t status) {
  if (lost_at_ || attempt_failed_) return;
  error_ = status;
  if (is_open_) lost_at_ = Now();
  attempt_failed_ = !is_open_;
}

bool Connection::IsDead() const { return lost_at_ && IsProvenDead(whereabouts_); }

std::string Connection::DescribeFault() const {
  if (error_ == UCS_OK || IsDead()) return "";
  const char* const reason = api_.ucs_status_string(error_);
  if (is_open_) return absl::StrCat("has died or been cut off (UCX: ", reason, ")");
  return absl::StrCat("cannot be reached (UCX: ", reason,
                      "; check the network, that UCX_NET_DEVICES names a device that reaches its "
                      "host, and that UCX_TLS leaves both ranks a transport in common)");
}

void Connection::Close() {
  if (endpoint_ == nullptr) return;
  const ucp_request_param_t force{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = UCP_EP_CLOSE_FLAG_FORCE};
  // UCX keeps a request that is freed early until it is done with it.
  for (void* request : {api_.ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &force),
                        std::exchange(proof_, nullptr)}) {
    if (UCS_PTR_IS_PTR(request)) api_.ucp_request_free(request);
  }
}

}  // namespace fusecomm::ucx
