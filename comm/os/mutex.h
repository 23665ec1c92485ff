// The standard mutexes, annotated so that the lint step can check ABSL_GUARDED_BY. absl::Mutex
// would do, but TSan cannot see into the prebuilt one, and it has no recursive kind.
#pragma once

#include <mutex>

#include "absl/base/thread_annotations.h"
#include "absl/cleanup/cleanup.h"

namespace fusecomm {

template <typename Standard>
class ABSL_LOCKABLE BasicMutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }
  bool try_lock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) { return mutex_.try_lock(); }

  // For code that its lock's holder reaches through a callback.
  void AssumeHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

  // Lets go for the length of `body`.
  template <typename Body>
  auto Unlocked(Body body) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    mutex_.unlock();
    const absl::Cleanup relock = [this] { mutex_.lock(); };
    return body();
  }

 private:
  Standard mutex_;
};
using Mutex = BasicMutex<std::mutex>;
using RecursiveMutex = BasicMutex<std::recursive_mutex>;

template <typename AnyMutex>
class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(AnyMutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex.lock();
  }
  MutexLock(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  AnyMutex& mutex_;
};

}  // namespace fusecomm
