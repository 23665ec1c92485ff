#include "comm/init/runtime.h"

#include <pthread.h>

namespace fusecomm {
namespace {

// Communicators made apart must share an engine, and only the process can introduce them.
struct Current {
  Mutex mutex;
  std::weak_ptr<Runtime> runtime;
};
alignas(Current) std::array<std::byte, sizeof(Current)> storage;
Current* const current = new (storage.data()) Current;
// A child starts afresh, since its parent's lock may be held.
const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { new (current) Current; });

}  // namespace

absl::StatusOr<std::shared_ptr<Runtime>> Runtime::Create() {
  FUSECOMM_ASSIGN_OR_RETURN(ProcessHandles handles, ProcessHandles::ForThisProcess());
  return std::make_shared<Runtime>(std::make_shared<Engine>(std::move(handles)));
}

absl::StatusOr<std::shared_ptr<Runtime>> Runtime::OfThisProcess() {
  const MutexLock lock(current->mutex);
  std::shared_ptr<Runtime> runtime = current->runtime.lock();
  if (runtime == nullptr) {
    FUSECOMM_ASSIGN_OR_RETURN(runtime, Create());
    current->runtime = runtime;
  }
  return runtime;
}

std::shared_ptr<Runtime> Runtime::IfAny() {
  const MutexLock lock(current->mutex);
  return current->runtime.lock();
}

absl::StatusOr<std::shared_ptr<ucx::Context>> Runtime::UcxContext(
    const ucx::Context::Options& options) {
  const MutexLock lock(mutex_);
  std::shared_ptr<ucx::Context>& context = ucx_contexts_[options.use];
  if (context == nullptr) {
    FUSECOMM_ASSIGN_OR_RETURN(context, ucx::Context::Create(options));
  }
  return context;
}

std::string Runtime::rdma_obstacle() const {
  const MutexLock lock(mutex_);
  return rdma_obstacle_;
}

void Runtime::NoteRdmaObstacle(std::string obstacle) {
  const MutexLock lock(mutex_);
  rdma_obstacle_ = std::move(obstacle);
}

}  // namespace fusecomm
