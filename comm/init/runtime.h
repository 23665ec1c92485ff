// What all communicators of one rank share.
#pragma once

#include <cstdint>
#include <memory>

#include "comm/backend/shm/handshake.h"
#include "comm/membership/witness_link.h"
#include "comm/os/machine.h"
#include "comm/os/mutex.h"
#include "comm/progress/engine.h"
#include "comm/transport/tcp/listener.h"
#include "comm/transport/ucx/context.h"

namespace fusecomm {

class Runtime {
 public:
  static absl::StatusOr<std::shared_ptr<Runtime>> Create();
  // The one that this process's communicators already use, or a new one if there is none.
  static absl::StatusOr<std::shared_ptr<Runtime>> OfThisProcess();
  // For a rank that is about to start at a `meeting`. If another thread is at the same one with
  // another `rank`, they are ranks of one job. This thread then gets a runtime of its own, now and
  // later, since ranks that shared an engine would wait for its lock in every call. Keep `rank`
  // until the start is over.
  static absl::StatusOr<std::shared_ptr<Runtime>> OfRank(const std::string& meeting,
                                                         const std::shared_ptr<int>& rank);
  static std::vector<std::shared_ptr<Runtime>> All();

  explicit Runtime(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}

  uint64_t id() const { return id_; }
  Engine& engine() const { return *engine_; }
  shm::ProcessHandleCache& processes() { return processes_; }
  tcp::Listener& listener() { return listener_; }
  WitnessLink& witness() { return witness_; }

  // Starts UCX for that use the first time.
  absl::StatusOr<std::shared_ptr<ucx::Context>> UcxContext(const ucx::Context::Options& options);
  // Why RDMA has failed this process, if it has, so that later communicators need not try again.
  std::string rdma_obstacle() const;
  void NoteRdmaObstacle(std::string obstacle);

 private:
  const uint64_t id_ = RandomIdentity();
  const std::shared_ptr<Engine> engine_;
  shm::ProcessHandleCache processes_;
  tcp::Listener listener_{[this] { engine_->WakeSleeper(); }};
  WitnessLink witness_;
  mutable Mutex mutex_;
  std::map<ucx::Use, std::shared_ptr<ucx::Context>> ucx_contexts_ ABSL_GUARDED_BY(mutex_);
  std::string rdma_obstacle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fusecomm
