#include "comm/core/task.h"

#include <algorithm>
#include <array>
#include <new>

namespace fusecomm {
namespace {

constexpr size_t kPooledFrameBytes = 1024;

// Has no destructor, because frames may be freed after the thread's destructors have run.
struct FramePool {
  std::array<void*, 8> frames;
  size_t count;
  size_t capacity;
  bool opened;
};
constinit thread_local FramePool pool{};

struct PoolKeeper {
  PoolKeeper() { pool = {.capacity = pool.frames.size(), .opened = true}; }
  ~PoolKeeper() {
    while (pool.count > 0) ::operator delete(pool.frames[--pool.count]);
    pool.capacity = 0;
  }
};

}  // namespace

void* Task::promise_type::operator new(size_t bytes) {
  if (bytes <= kPooledFrameBytes && pool.count > 0) return pool.frames[--pool.count];
  if (!pool.opened) {
    static thread_local const PoolKeeper kKeeper;
  }
  return ::operator new(std::max(bytes, kPooledFrameBytes));
}

void Task::promise_type::operator delete(void* frame, size_t bytes) {
  if (bytes <= kPooledFrameBytes && pool.count < pool.capacity) {
    pool.frames[pool.count++] = frame;
  } else {
    ::operator delete(frame);
  }
}

Task Concurrently(std::span<Task> tasks) {
  const auto any_can_step = [tasks] { return std::ranges::any_of(tasks, &Task::CanStep); };
  for (;;) {
    for (Task& task : tasks) task.Step();
    if (std::ranges::all_of(tasks, &Task::done)) co_return;
    co_await Pause();
    co_await Until(any_can_step);
  }
}

}  // namespace fusecomm
