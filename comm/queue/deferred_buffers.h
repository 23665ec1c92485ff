// The buffers of requests whose operation has yet to start, as in a fusion queue.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "comm/os/mutex.h"

namespace fusecomm {

inline bool IsInside(const void* data, std::span<const std::byte> memory) {
  return reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(memory.data()) <
         memory.size();
}

// Any thread may use it.
class DeferredBuffers {
 public:
  void Add(const void* request, const void* in, const void* out) {
    const MutexLock lock(mutex_);
    entries_.push_back({request, in, out});
  }
  void Remove(const void* request) {
    const MutexLock lock(mutex_);
    std::erase_if(entries_, [request](const Entry& each) { return each.request == request; });
  }
  bool AnyIn(std::span<const std::byte> memory) const {
    const MutexLock lock(mutex_);
    return std::ranges::any_of(entries_, [memory](const Entry& each) {
      return IsInside(each.in, memory) || IsInside(each.out, memory);
    });
  }

 private:
  struct Entry {
    const void* request;
    const void* in;
    const void* out;
  };

  mutable Mutex mutex_;
  std::vector<Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fusecomm
