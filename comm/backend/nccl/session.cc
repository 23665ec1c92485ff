#include "comm/backend/nccl/session.h"

#include <thread>

#include "comm/os/clock.h"

namespace fusecomm::nccl {

Session::~Session() {
  constexpr std::chrono::seconds kTimeToFinalize(2);
  const Entry entry(*this);
  const Time deadline = Now() + kTimeToFinalize;
  const auto in_time = [deadline] { return Now() < deadline ? absl::OkStatus() : TimedOut(); };
  if (comm_ != nullptr && api_.Check("finalize", api_.ncclCommFinalize(comm_)).ok() &&
      AwaitIdle(in_time).ok()) {
    api_.ncclCommDestroy(std::exchange(comm_, nullptr));
  }
  TryAbort();
  if (stream_ != nullptr) gpu_.driver().cuStreamDestroy_v2(stream_);
}

absl::Status Session::Join(const UniqueId& id, bool collnet) {
  FUSECOMM_ASSIGN_OR_RETURN(stream_, gpu_.CreateUrgentStream());
  Config config{.comm_name = evidence_.name(), .collnet_enable = collnet ? 1 : 0};
  return api_.Check("start", api_.ncclCommInitRankConfig(&comm_, size_, id, rank_, &config));
}

absl::StatusOr<bool> Session::IsIdle() const {
  if (comm_ == nullptr)
    return Error(absl::StatusCode::kAborted, "the NCCL communicator is aborted");
  int state = 0;
  FUSECOMM_RETURN_IF_ERROR(api_.Check("tell its state", api_.ncclCommGetAsyncError(comm_, &state)));
  FUSECOMM_RETURN_IF_ERROR(api_.Check("go on", state));
  return state != kInProgress;
}

// A launch takes microseconds, but the first use of a peer lasts until that peer comes.
absl::Status Session::AwaitIdle(absl::FunctionRef<absl::Status()> meanwhile) const {
  constexpr std::chrono::milliseconds kSpinTime(1);
  for (const Time start = Now();;) {
    FUSECOMM_ASSIGN_OR_RETURN(const bool idle, IsIdle());
    if (idle) return absl::OkStatus();
    if (Now() < start + kSpinTime) {
      std::this_thread::yield();
    } else {
      FUSECOMM_RETURN_IF_ERROR(meanwhile());
      std::this_thread::sleep_for(kSpinTime);
    }
  }
}

absl::Status Session::Group(absl::FunctionRef<void(Note note)> calls) {
  if (comm_ == nullptr) return IsIdle().status();
  absl::Status status;
  const auto note = [&](int result) { status.Update(api_.Check("take a call", result)); };
  // NCCL is safe for only one thread at a time, even across the communicators of one GPU.
  static auto& one_at_a_time = *new std::mutex;
  std::unique_lock lock(one_at_a_time);
  note(api_.ncclGroupStart());
  calls(note);
  const int ended = api_.ncclGroupEnd();
  note(ended);
  lock.unlock();
  return status.ok() && ended == kInProgress ? AwaitIdle(meanwhile_) : status;
}

bool Session::TryAbort() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock.owns_lock()) return false;
  const cuda::Gpu::Scope scope(gpu_);
  if (comm_ != nullptr) api_.ncclCommAbort(std::exchange(comm_, nullptr));
  return true;
}

}  // namespace fusecomm::nccl
