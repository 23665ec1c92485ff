// Collectives as coroutines: state machines that read as straight code and never block.
//
// A task runs only inside Step(). It hands control back with `co_await Until(condition)` or
// `co_await Pause()`, and calls another task with `co_await`. Tasks return no errors: they report
// one to the communicator's Health and halt, and their owner then destroys them.
#pragma once

#include <coroutine>
#include <cstddef>
#include <span>
#include <utility>

namespace fusecomm {

// Where a chain of tasks goes on, and when it may.
struct Continuation {
  std::coroutine_handle<> next;
  bool (*holds)(const void* condition) = nullptr;
  const void* condition = nullptr;
};

// NOLINTBEGIN(readability-identifier-naming): the language names these.
class [[nodiscard]] Task {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  struct promise_type {
    struct ReturnToCaller : std::suspend_always {
      static std::coroutine_handle<> await_suspend(Handle done) noexcept {
        return done.promise().caller;
      }
    };

    // Frames are recycled, so that a small call does not allocate.
    static void* operator new(size_t bytes);
    static void operator delete(void* frame, size_t bytes);

    Task get_return_object() {
      own_continuation.next = Handle::from_promise(*this);
      return Task(Handle::from_promise(*this));
    }
    static std::suspend_always initial_suspend() noexcept { return {}; }
    static ReturnToCaller final_suspend() noexcept { return {}; }
    void return_void() {}
    static void unhandled_exception() { throw; }

    Continuation own_continuation;
    Continuation* continuation = &own_continuation;
    std::coroutine_handle<> caller = std::noop_coroutine();
  };

  // Has nothing to do.
  Task() = default;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  bool done() const { return !handle_ || handle_.done(); }

  bool CanStep() const {
    if (done()) return false;
    const Continuation& continuation = handle_.promise().own_continuation;
    return continuation.holds == nullptr || continuation.holds(continuation.condition);
  }

  // Runs to the next wait or pause. Returns whether it could run at all.
  bool Step() {
    if (!CanStep()) return false;
    handle_.promise().own_continuation.next.resume();
    return true;
  }

  bool await_ready() const { return done(); }
  Handle await_suspend(Handle caller) {
    handle_.promise().caller = caller;
    handle_.promise().continuation = caller.promise().continuation;
    return handle_;
  }
  void await_resume() const {}

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

template <typename Condition>
class [[nodiscard]] Until {
 public:
  explicit Until(Condition condition) : condition_(condition) {}

  bool await_ready() const { return condition_(); }
  void await_suspend(Task::Handle waiter) const {
    *waiter.promise().continuation = {
        .next = waiter,
        .holds =
            [](const void* condition) { return (*static_cast<const Condition*>(condition))(); },
        .condition = &condition_};
  }
  void await_resume() const {}

 private:
  Condition condition_;
};

// Lets other work and other threads in between two stretches of a long copy.
struct [[nodiscard]] Pause : std::suspend_always {
  static void await_suspend(Task::Handle pauser) {
    *pauser.promise().continuation = {.next = pauser};
  }
};
// NOLINTEND(readability-identifier-naming)

// Steps `tasks` in turn until all are done.
Task Concurrently(std::span<Task> tasks);

}  // namespace fusecomm
