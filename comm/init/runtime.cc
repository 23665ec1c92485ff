#include "comm/init/runtime.h"

#include <pthread.h>

#include <thread>

namespace fusecomm {
namespace {

// Communicators made apart must share an engine, and only the process can introduce them.
struct Current {
  Mutex mutex;
  std::weak_ptr<Runtime> runtime;
  std::map<std::thread::id, std::weak_ptr<Runtime>> of_threads;
  std::map<std::string, std::weak_ptr<int>> arrivals;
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

absl::StatusOr<std::shared_ptr<Runtime>> Runtime::OfRank(const std::string& meeting,
                                                         const std::shared_ptr<int>& rank) {
  {
    const MutexLock lock(current->mutex);
    const auto has_expired = [](const auto& entry) { return entry.second.expired(); };
    std::erase_if(current->arrivals, has_expired);
    std::erase_if(current->of_threads, has_expired);
    const std::shared_ptr<int> first =
        current->arrivals.emplace(meeting, rank).first->second.lock();
    std::weak_ptr<Runtime>& own = current->of_threads[std::this_thread::get_id()];
    if (std::shared_ptr<Runtime> runtime = own.lock()) return runtime;
    if (first != nullptr && *first != *rank) {
      FUSECOMM_ASSIGN_OR_RETURN(std::shared_ptr<Runtime> runtime, Create());
      own = runtime;
      return runtime;
    }
  }
  return OfThisProcess();
}

std::vector<std::shared_ptr<Runtime>> Runtime::All() {
  const MutexLock lock(current->mutex);
  std::vector<std::shared_ptr<Runtime>> all = {current->runtime.lock()};
  for (const auto& [thread, runtime] : current->of_threads) all.push_back(runtime.lock());
  std::erase(all, nullptr);
  return all;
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
