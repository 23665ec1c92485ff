#include "comm/progress/progress_thread.h"

#include "comm/os/thread.h"

namespace fusecomm {
namespace {

constexpr std::chrono::milliseconds kShortRest(1);
constexpr std::chrono::milliseconds kLongestRest(50);

}  // namespace

ProgressThread::~ProgressThread() {
  if (!thread_.joinable()) return;
  {
    const MutexLock lock(shared_->mutex);
    shared_->stopping = true;
  }
  shared_->changed.notify_one();
  if (thread_.get_id() == std::this_thread::get_id()) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

void ProgressThread::Launch(std::function<void()> work) {
  const MutexLock lock(shared_->mutex);
  if (running_) return;
  thread_ =
      StartThread("fusecomm", [shared = shared_, work = std::move(work)] { Loop(*shared, work); });
  running_ = true;
}

void ProgressThread::Wake(bool urgent) {
  if (!running_) return;
  // The thread sets `parked` and then reads `wanted`, so one of us sees the other.
  shared_->wanted = true;
  if (!urgent && !shared_->parked) return;
  {
    const MutexLock lock(shared_->mutex);
    shared_->urgent = true;
  }
  shared_->changed.notify_one();
}

void ProgressThread::Loop(Shared& shared, const std::function<void()>& work) {
  const MutexLock lock(shared.mutex);
  const auto roused = [&] {
    shared.mutex.AssumeHeld();
    return shared.urgent || shared.stopping;
  };
  while (!shared.stopping) {
    shared.urgent = false;
    const bool was_wanted = shared.wanted.exchange(false);
    shared.mutex.Unlocked(std::cref(work));
    if (was_wanted) shared.changed.wait_for(shared.mutex, kShortRest, roused);
    shared.parked = true;
    shared.changed.wait_for(shared.mutex, kLongestRest, [&] { return roused() || shared.wanted; });
    shared.parked = false;
  }
}

}  // namespace fusecomm
