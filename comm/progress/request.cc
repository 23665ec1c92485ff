#include "comm/progress/request.h"

#include <sys/eventfd.h>

#include <algorithm>

#include "comm/progress/engine.h"

namespace fusecomm {

bool Request::done() const {
  const Stage stage = stage_.load();
  return stage == Stage::kDone ||
         (stage == Stage::kCallingBack && calling_back_.load() == std::this_thread::get_id());
}

bool Request::Test() {
  if (done()) return true;
  StartIfDeferred();
  engine_->Poll();
  return done();
}

bool Request::WaitUntil(Time deadline) {
  if (done()) return true;
  StartIfDeferred();
  return engine_->WaitUntil([this] { return done(); }, deadline);
}

absl::Status Request::Wait() {
  WaitUntil(Time::max());
  return status_;
}

void Request::OnCompletion(Callback callback) {
  {
    const MutexLock lock(mutex_);
    if (!finished()) return callbacks_.push_back(std::move(callback));
  }
  callback(status_);
}

absl::StatusOr<int> Request::OpenEvent() {
  if (!engine_->allows_progress_thread())
    return Invalid("a descriptor needs the progress thread; without it, call fusecomm_test()");
  if (!finished()) {
    StartIfDeferred();
    engine_->EnableProgressThread();
    engine_->WakeProgressThread();
  }
  const MutexLock lock(mutex_);
  if (!event_.valid())
    event_ = Descriptor(eventfd(stage_ == Stage::kDone ? 1 : 0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event_.valid()) return ErrnoError("create an event descriptor");
  return event_.get();
}

void Request::CloseEvent() {
  const MutexLock lock(mutex_);
  event_ = Descriptor();
}

absl::StatusOr<bool> Request::Cancel() { return engine_->Cancel(*this); }

absl::Status Request::OrderStream(void* /*stream*/) {
  return Invalid("a stream can wait only for an operation on device memory");
}

bool Request::Finish(const absl::Status& status) {
  status_ = status;
  const MutexLock lock(mutex_);
  if (callbacks_.empty()) {
    MarkDone();
    return false;
  }
  stage_ = Stage::kCallingBack;
  return true;
}

void Request::MarkDone() {
  stage_ = Stage::kDone;
  if (event_.valid()) eventfd_write(event_.get(), 1);
}

void Request::RunCallbacks() {
  std::vector<Callback> callbacks;
  {
    const MutexLock lock(mutex_);
    callbacks.swap(callbacks_);
  }
  calling_back_ = std::this_thread::get_id();
  for (const Callback& callback : callbacks) callback(status_);
  const MutexLock lock(mutex_);
  MarkDone();
}

Promise::Promise(Engine& engine) { engine_ = engine.shared_from_this(); }

RequestPtr Promise::Resolved(Engine& engine) {
  const auto promise = std::make_shared<Promise>(engine);
  promise->Resolve(absl::OkStatus());
  return promise;
}

void Promise::Resolve(const absl::Status& status) {
  if (Finish(status)) RunCallbacks();
  engine_->WakeSleeper();
}

void Promise::Follow(const RequestPtr& work) {
  {
    const MutexLock lock(work_mutex_);
    work_ = work;
  }
  work->OnCompletion(
      [self = shared_from_this()](const absl::Status& status) { self->Resolve(status); });
}

RequestPtr Promise::StartedWork() {
  StartIfDeferred();
  const MutexLock lock(work_mutex_);
  return work_.lock();
}

absl::Status Promise::OrderStream(void* stream) {
  const RequestPtr work = StartedWork();
  return work != nullptr ? work->OrderStream(stream) : Wait();
}

bool Promise::IsOnStream() {
  const RequestPtr work = StartedWork();
  return work != nullptr && work->IsOnStream();
}

std::optional<size_t> WaitAny(std::span<Request* const> requests, Time deadline) {
  std::optional<size_t> found;
  const auto any_done = [&] {
    const auto done = std::ranges::find_if(
        requests, [](const Request* request) { return request != nullptr && request->done(); });
    if (done != requests.end()) found = done - requests.begin();
    return found.has_value();
  };
  if (any_done()) return found;
  for (Request* request : requests) {
    if (request != nullptr) request->StartIfDeferred();
  }
  // One engine drives all of a rank's pending requests.
  const Request* first = *std::ranges::find_if(requests, std::identity());
  first->engine_->WaitUntil(any_done, deadline);
  return found;
}

absl::Status WaitAll(std::span<const RequestPtr> requests) {
  absl::Status first_failure;
  for (const RequestPtr& request : requests) {
    if (request != nullptr) first_failure.Update(request->Wait());
  }
  return first_failure;
}

}  // namespace fusecomm
