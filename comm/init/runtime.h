// What all communicators of one rank share.
#pragma once

#include <cstdint>
#include <memory>

#include "comm/backend/shm/handshake.h"
#include "comm/os/machine.h"
#include "comm/os/mutex.h"
#include "comm/progress/engine.h"

namespace fusecomm {
namespace ucx {
class Context;
}  // namespace ucx

class Runtime {
 public:
  static absl::StatusOr<std::shared_ptr<Runtime>> Create();
  // The one that this process's communicators already use, or a new one if there is none.
  static absl::StatusOr<std::shared_ptr<Runtime>> OfThisProcess();

  explicit Runtime(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}

  uint64_t id() const { return id_; }
  Engine& engine() const { return *engine_; }
  shm::ProcessHandleCache& processes() { return processes_; }
  // Starts UCX on first use.
  absl::StatusOr<std::shared_ptr<const ucx::Context>> UcxContext();

 private:
  const uint64_t id_ = RandomIdentity();
  const std::shared_ptr<Engine> engine_;
  shm::ProcessHandleCache processes_;
  Mutex mutex_;
  std::shared_ptr<const ucx::Context> ucx_context_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fusecomm
