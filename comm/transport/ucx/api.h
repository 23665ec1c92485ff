// The functions of UCX that we use, loaded at run time.
#pragma once

#include <ucp/api/ucp.h>
#include <ucs/config/global_opts.h>
#include <ucs/debug/log_def.h>

#include <string>

#include "comm/os/status.h"

#define FUSECOMM_UCX_FUNCTIONS(X) \
  X(ucp_cleanup)                  \
  X(ucp_config_modify)            \
  X(ucp_config_read)              \
  X(ucp_config_release)           \
  X(ucp_context_print_info)       \
  X(ucp_ep_close_nbx)             \
  X(ucp_ep_create)                \
  X(ucp_ep_flush_nbx)             \
  X(ucp_get_version)              \
  X(ucp_init_version)             \
  X(ucp_mem_map)                  \
  X(ucp_mem_unmap)                \
  X(ucp_request_cancel)           \
  X(ucp_request_free)             \
  X(ucp_tag_msg_recv_nbx)         \
  X(ucp_tag_probe_nb)             \
  X(ucp_tag_recv_nbx)             \
  X(ucp_tag_send_nbx)             \
  X(ucp_worker_arm)               \
  X(ucp_worker_create)            \
  X(ucp_worker_destroy)           \
  X(ucp_worker_get_efd)           \
  X(ucp_worker_progress)          \
  X(ucp_worker_query)             \
  X(ucp_worker_release_address)   \
  X(ucs_global_opts_set_value)    \
  X(ucs_log_push_handler)         \
  X(ucs_status_string)

namespace fusecomm::ucx {

struct Api {
#define FUSECOMM_DECLARE(function) decltype(&::function) function = nullptr;  // NOLINT
  FUSECOMM_UCX_FUNCTIONS(FUSECOMM_DECLARE)
#undef FUSECOMM_DECLARE

  std::string path;
  std::string version;
  bool takes_prefixes = true;       // Whether ucp_config_modify knows TCP_CONN_NB, or only CONN_NB.
  bool takes_registrations = true;  // Whether a transfer can name its memory's.

  // Loads libucp.so.0, or FUSECOMM_UCX_LIBRARY, the first time.
  static absl::StatusOr<const Api*> Get();

  // With what UCX has warned of meanwhile.
  std::string Explain(ucs_status_t status) const;
  absl::Status Check(std::string_view attempt, ucs_status_t status) const;
};

}  // namespace fusecomm::ucx
