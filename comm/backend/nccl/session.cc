#include "comm/backend/nccl/session.h"

#include <unistd.h>

#include <thread>

#include "comm/os/clock.h"

namespace fusecomm::nccl {
namespace {

using std::chrono::milliseconds;

// From this release on, ncclCommAbort inside a group raises its flag at once, but frees nothing
// until the group ends.
constexpr int kFirstVersionToDeferAborts = 22200;

// A neighbour's traffic may pass through this rank's NCCL, whose destroy therefore lasts until the
// neighbours have closed too. The process must not exit before, so it waits while one of these
// lives.
class DelayOfExit {
 public:
  DelayOfExit() {
    [[maybe_unused]] static const int kRegistered = std::atexit(Wait);
    owner = getpid();
    ++count;
  }
  DelayOfExit(const DelayOfExit&) = delete;
  ~DelayOfExit() { --count; }

 private:
  static void Wait() {
    const Time deadline = Now() + std::chrono::seconds(60);
    while (count > 0 && owner == getpid() && Now() < deadline)
      std::this_thread::sleep_for(milliseconds(1));
  }

  static inline std::atomic<int> count = 0;
  static inline std::atomic<pid_t> owner = 0;
};

}  // namespace

absl::Status Session::Refusal() {
  return Error(absl::StatusCode::kAborted, "the NCCL communicator is aborted");
}

absl::Status Session::Join(const UniqueId& id, bool collnet, bool blocking) {
  const cuda::Gpu::Scope scope(gpu_);
  FUSECOMM_ASSIGN_OR_RETURN(stream_, gpu_.CreateUrgentStream());
  FUSECOMM_ASSIGN_OR_RETURN(failed_, gpu_.guards().TakeWord());
  blocking &= api_.version_code >= kFirstVersionToDeferAborts;
  joining_ = true;
  std::thread([=, this, alive = shared_from_this()] {
    const std::scoped_lock lock(mutex_);
    const cuda::Gpu::Scope its_scope(gpu_);
    Config config{.blocking = blocking ? 1 : 0,
                  .comm_name = evidence_.name(),
                  .collnet_enable = collnet ? 1 : 0};
    Comm comm = nullptr;
    const int result = api_.ncclCommInitRankConfig(&comm, size_, id, rank_, &config);
    comm_ = comm;
    joined_ = api_.Check("start", result);
    blocking_ = result != kInProgress;  // NCCL_COMM_BLOCKING overrides the config.
    joining_ = false;
  }).detach();
  return absl::OkStatus();
}

absl::StatusOr<bool> Session::Poll() const {
  FUSECOMM_RETURN_IF_ERROR(joined_);
  if (comm_ == nullptr) return Refusal();
  int state = 0;
  FUSECOMM_RETURN_IF_ERROR(api_.Check("tell its state", api_.ncclCommGetAsyncError(comm_, &state)));
  FUSECOMM_RETURN_IF_ERROR(api_.Check("go on", state));
  return state != kInProgress;
}

// ncclCommGetAsyncError frees the last call's job, so not even two polls may overlap.
absl::StatusOr<bool> Session::IsIdle() {
  if (joining_) return false;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock.owns_lock()) return false;
  return Poll();
}

// A launch takes microseconds, but the first use of a peer lasts until that peer comes.
absl::Status Session::AwaitIdle(absl::FunctionRef<absl::Status()> meanwhile) {
  constexpr milliseconds kSpinTime(1);
  for (const Time start = Now();;) {
    FUSECOMM_ASSIGN_OR_RETURN(const bool idle, Poll());
    if (idle) return absl::OkStatus();
    if (Now() < start + kSpinTime) {
      std::this_thread::yield();
    } else {
      FUSECOMM_RETURN_IF_ERROR(aborting_ ? Refusal() : meanwhile());
      std::this_thread::sleep_for(kSpinTime);
    }
  }
}

absl::Status Session::Group(absl::FunctionRef<void(Note note)> calls,
                            absl::FunctionRef<absl::Status()> meanwhile) {
  // NCCL launches for only one thread at a time, even across communicators. But one that holds this
  // for long is waiting to connect, perhaps to a peer that first needs our call.
  static auto& one_at_a_time = *new std::recursive_timed_mutex;
  const std::unique_lock launching(one_at_a_time,
                                   std::chrono::system_clock::now() + milliseconds(100));
  const std::scoped_lock lock(mutex_);
  if (refusing_) return Refusal();
  absl::Status status;
  const auto note = [&](int result) { status.Update(api_.Check("take a call", result)); };
  note(api_.ncclGroupStart());
  calls(note);
  const int ended = api_.ncclGroupEnd();
  note(ended);
  if (status.ok() && ended == kInProgress) status = AwaitIdle(meanwhile);
  if (!status.ok()) refusing_ = true;
  return status;
}

absl::StatusOr<void*> Session::Register(void* data, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (refusing_) return Refusal();
  void* handle = nullptr;
  FUSECOMM_RETURN_IF_ERROR(
      api_.Check("register memory", api_.ncclCommRegister(comm_, data, bytes, &handle)));
  return handle;
}

void Session::Deregister(void* handle) {
  if (handle == nullptr || refusing_) return;
  const std::scoped_lock lock(mutex_);
  if (!refusing_) api_.ncclCommDeregister(comm_, handle);
}

// ncclCommAbort raises a flag at once, but returns only when the whole GPU is idle.
void Session::Abort() {
  // An aborted kernel lets its peers finish with garbage, so they must have heard of the failure.
  static constexpr milliseconds kTimeForPeersToHear(100);
  refusing_ = true;
  if (aborting_.exchange(true)) return;
  std::thread([this, alive = shared_from_this()] {
    std::this_thread::sleep_for(kTimeForPeersToHear);
    // A start is left to end by itself: it would go on in memory that the abort has freed.
    while (joining_) std::this_thread::sleep_for(milliseconds(10));
    const cuda::Gpu::Scope scope(gpu_);
    std::unique_lock lock(mutex_, std::try_to_lock);
    // Only the flag gets a caller out of a blocking call, and that may take seconds.
    const bool caller_is_inside = !lock.owns_lock() && blocking_ && comm_ != nullptr;
    if (caller_is_inside) {
      api_.ncclGroupStart();
      api_.ncclCommAbort(comm_);
    }
    if (!lock.owns_lock()) lock.lock();
    const Comm comm = comm_.exchange(nullptr);
    lock.unlock();
    if (caller_is_inside) {
      api_.ncclGroupEnd();
    } else if (comm != nullptr) {
      api_.ncclCommAbort(comm);
    }
  }).detach();
}

void Session::Abandon() {
  // NCCL still points to the evidence.
  static Mutex& mutex = *new Mutex;
  static auto& abandoned = *new std::vector<std::shared_ptr<Session>>;
  const MutexLock lock(mutex);
  abandoned.push_back(shared_from_this());
}

void Session::Close() {
  if (refusing_ || joining_) Abort();
  const auto delay = aborting_ ? nullptr : std::make_shared<DelayOfExit>();
  gpu_.ReleaseWhenIdle([this, alive = shared_from_this(), delay] {
    raised_.reset();
    if (stream_ != nullptr) gpu_.driver().cuStreamDestroy_v2(stream_);
    if (aborting_) return;
    const std::scoped_lock lock(mutex_);
    refusing_ = true;
    if (comm_ == nullptr) return;
    const Time deadline = Now() + std::chrono::seconds(2);
    const auto in_time = [deadline] { return Now() < deadline ? absl::OkStatus() : TimedOut(); };
    const bool finalized =
        api_.Check("finalize", api_.ncclCommFinalize(comm_)).ok() && AwaitIdle(in_time).ok();
    (finalized ? api_.ncclCommDestroy : api_.ncclCommAbort)(comm_.exchange(nullptr));
  });
}

}  // namespace fusecomm::nccl
