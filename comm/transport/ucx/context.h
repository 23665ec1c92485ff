// UCX's view of this machine's devices, shared by a rank's communicators.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "comm/os/mutex.h"
#include "comm/transport/ucx/api.h"

namespace fusecomm::ucx {

// UCX may abort the process if it runs out of descriptors or address space while it starts.
absl::Status CheckResourcesToStart();
// Later, it reports that as a broken connection, or stalls.
absl::Status CheckResourcesToGoOn();

// A tag is the sender's rank in the low bits and a channel above them.
inline constexpr int kSenderBits = 24;
inline constexpr ucp_tag_t kSenderMask = (ucp_tag_t{1} << kSenderBits) - 1;

enum class Use : uint8_t {
  kRdmaOnly,  // UCX's TCP admits anyone, and its shared memory hangs between some containers.
  kAsTold,    // Whatever the user's settings allow; if those are silent, RDMA where there is any.
};

class Context : public std::enable_shared_from_this<Context> {
 public:
  struct Options {
    Use use;
    int ranks = 1;       // From many, UCX prefers transports that need no queue for each peer.
    bool polls = false;  // Never sleeps on events. It also does so if its devices have none.
  };
  // Honours the user's settings, and sets better defaults where there are none.
  static absl::StatusOr<std::shared_ptr<Context>> Create(Options options);

  Context(const Api& api, ucp_context_h handle, bool polls);
  Context(const Context&) = delete;
  ~Context() { api_.ucp_cleanup(handle_); }

  const Api& api() const { return api_; }
  ucp_context_h handle() const { return handle_; }
  bool polls() const { return polls_; }

  // Such as "tcp/eth0" and "rc_mlx5/mlx5_0:1".
  const std::vector<std::string>& transports() const { return transports_; }
  bool Has(std::string_view transport) const;

  // From any thread. Null if that fails or gains nothing; UCX then registers what it needs.
  std::shared_ptr<void> Register(std::span<std::byte> memory);
  // Of the registered memory that holds these bytes, or null.
  ucp_mem_h RegistrationOf(const void* data, size_t bytes) const;

 private:
  struct Registration {
    const std::byte* end;
    ucp_mem_h handle;
  };

  static absl::StatusOr<std::shared_ptr<Context>> Start(const Options& options,
                                                        const std::string& only_devices);
  std::string RdmaPorts() const;

  const Api& api_;
  ucp_context_h handle_;
  const bool polls_;
  std::vector<std::string> transports_;
  mutable Mutex mutex_;
  std::map<const void*, Registration> registrations_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fusecomm::ucx
