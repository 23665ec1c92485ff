// A thread that does some work when woken, and now and then unasked.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <thread>

#include "comm/os/mutex.h"

namespace fusecomm {

class ProgressThread {
 public:
  // The work itself may cause this.
  ~ProgressThread();

  bool running() const { return running_; }
  // Only the first call counts.
  void Launch(std::function<void()> work);

  // Waking costs microseconds, so after working the thread rests for a millisecond, in which only
  // urgent calls disturb it.
  void Wake(bool urgent);

 private:
  struct Shared {
    Mutex mutex;
    std::condition_variable_any changed;
    std::atomic<bool> wanted = false;
    std::atomic<bool> parked = false;
    bool urgent ABSL_GUARDED_BY(mutex) = false;
    bool stopping ABSL_GUARDED_BY(mutex) = false;
  };

  static void Loop(Shared& shared, const std::function<void()>& work);

  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::atomic<bool> running_ = false;
  std::thread thread_;
};

}  // namespace fusecomm
