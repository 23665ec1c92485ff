#include "comm/init/runtime.h"

#include "comm/backend/ucx/worker.h"

namespace fusecomm {

absl::StatusOr<std::shared_ptr<Runtime>> Runtime::Create() {
  FUSECOMM_ASSIGN_OR_RETURN(ProcessHandles handles, ProcessHandles::ForThisProcess());
  return std::make_shared<Runtime>(std::make_shared<Engine>(std::move(handles)));
}

absl::StatusOr<std::shared_ptr<Runtime>> Runtime::OfThisProcess() {
  // Communicators made apart must share an engine, and only the process can introduce them.
  struct Current {
    Mutex mutex;
    std::weak_ptr<Runtime> runtime;
    uint32_t fork_generation = 0;
  };
  static Current& current = *new Current();
  const MutexLock lock(current.mutex);
  std::shared_ptr<Runtime> runtime =
      current.fork_generation == ForkGeneration() ? current.runtime.lock() : nullptr;
  if (runtime == nullptr) {
    FUSECOMM_ASSIGN_OR_RETURN(runtime, Create());
    current.runtime = runtime;
    current.fork_generation = ForkGeneration();
  }
  return runtime;
}

absl::StatusOr<std::shared_ptr<const ucx::Context>> Runtime::UcxContext() {
  const MutexLock lock(mutex_);
  if (ucx_context_ == nullptr) {
    FUSECOMM_ASSIGN_OR_RETURN(ucx_context_, ucx::Context::Create());
    FUSECOMM_RETURN_IF_ERROR(ucx::ReadRoutes(ucx_context_));
  }
  return ucx_context_;
}

}  // namespace fusecomm
