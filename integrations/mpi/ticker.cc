#include "integrations/mpi/ticker.h"

#include <csignal>

namespace fusecomm::mpi {

void Ticker::WakeSlowly() {
  const std::lock_guard lock(mutex_);
  is_wanted_ = true;
  if (is_parked_) changed_.notify_one();
  if (thread_.joinable() || is_stopping_) return;
  // The program's signals must go to its own threads.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  thread_ = std::thread(&Ticker::Loop, this);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void Ticker::Stop() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Ticker::Loop() {
  pthread_setname_np(pthread_self(), "fusecomm-mpi");
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, interval_, [this] { return is_stopping_; })) {
    // One more turn after the last wish spares a busy program the cost of waking this thread.
    const bool was_wanted = is_wanted_.exchange(false);
    lock.unlock();
    const bool goes_on = work_() || was_wanted;
    lock.lock();
    is_parked_ = true;
    changed_.wait(lock, [&] { return goes_on || is_wanted_ || is_stopping_; });
    is_parked_ = false;
  }
}

}  // namespace fusecomm::mpi
