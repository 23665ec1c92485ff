#include "work_state.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "excuses.h"

namespace fusecomm::pytorch {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kSecondsBetweenSignalChecks = 0.1;

thread_local bool in_callback = false;

// Dropping a tensor may take the GIL, which the progress thread must not do while Python exits. So
// it leaves finished works here, for the next caller to drop.
class FinishedWorks {
 public:
  static void Add(std::shared_ptr<WorkState> state) {
    const std::scoped_lock lock(Get().mutex_);
    Get().works_.push_back(std::move(state));
  }

  static void Clear() {
    if (in_callback) return;
    std::vector<std::shared_ptr<WorkState>> dropped;
    const std::scoped_lock lock(Get().mutex_);
    dropped.swap(Get().works_);
  }

 private:
  static FinishedWorks& Get() {
    static FinishedWorks& works = *new FinishedWorks;
    return works;
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<WorkState>> works_;
};

bool IsLoss(fusecomm_status status) {
  return status == FUSECOMM_PEER_LOST || status == FUSECOMM_TIMEOUT || status == FUSECOMM_ABORTED;
}

// PyTorch wraps the error in others, so only its text can tell the status.
std::exception_ptr FailureOf(fusecomm_status status, const char* message) {
  return std::make_exception_ptr(c10::DistBackendError(
      {"", __FILE__, __LINE__},
      c10::str("fusecomm: ", message, " [", fusecomm_status_name(status), "]")));
}

template <typename Stream>
void* NativeHandle(const Stream& stream) {
  if constexpr (requires { stream.native_handle(); }) {
    return stream.native_handle();
  } else {
    const pybind11::gil_scoped_acquire gil;
    return PyLong_AsVoidPtr(pybind11::module_::import("torch._C")
                                .attr("_cuda_getCurrentRawStream")(stream.device_index())
                                .ptr());
  }
}

void CheckAlike(const std::vector<at::Tensor>& tensors) {
  TORCH_CHECK(!tensors.empty(), "fusecomm: the list of tensors is empty");
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.dtype() == tensors[0].dtype(), "fusecomm: one list has both ",
                tensors[0].dtype(), " and ", tensor.dtype());
  }
}

}  // namespace

void Check(fusecomm_status status) {
  if (status != FUSECOMM_OK) std::rethrow_exception(FailureOf(status, fusecomm_last_error()));
}

void CheckSignals() {
  if (in_callback || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

void* CurrentStream(at::Device device) {
  return device.is_cpu()
             ? nullptr
             : NativeHandle(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

std::function<void()> StartSpan(const std::string& title, at::TensorList tensors) {
  const auto span = std::make_shared<at::RecordFunction>(at::RecordScope::USER_SCOPE);
  if (!span->isActive()) return nullptr;
  span->_setAsync();
  const std::vector<c10::IValue> inputs(tensors.begin(), tensors.end());
  span->before(title, c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
  return at::wrapPropagateTLSState([span] { span->end(); });
}

void WorkState::BeginSpan(at::TensorList tensors) {
  if (!title_.empty()) end_span_ = StartSpan(std::exchange(title_, {}), tensors);
}

WorkState::WorkState(bool stages_on_host) : stages_on_host_(stages_on_host) {
  FinishedWorks::Clear();
}

WorkState::~WorkState() {
  for (fusecomm_request* request : requests_) fusecomm_request_release(request);
}

at::Tensor WorkState::Hold(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.layout() == at::kStrided, "fusecomm: only all_reduce takes sparse tensors");
  TORCH_CHECK(tensor.is_cpu() || tensor.is_cuda() || tensor.is_privateuseone(),
              "fusecomm: a tensor is on ", tensor.device(), "; only cpu and cuda work");
  BeginSpan(tensor);
  if (stages_on_host_) return held_.emplace_back(tensor.cpu());
  TORCH_CHECK(held_.empty() || tensor.device() == device_,
              "fusecomm: one call has tensors on both ", device_, " and ", tensor.device());
  device_ = tensor.device();
  return held_.emplace_back(tensor);
}

at::Tensor WorkState::In(const at::Tensor& tensor) {
  at::Tensor held = Hold(tensor);
  if (held.is_contiguous() && !held.is_conj() && !held.is_neg()) return held;
  return Hold(at::empty(held.sizes(), held.options()).copy_(held));
}

at::Tensor WorkState::In(const std::vector<at::Tensor>& tensors) {
  CheckAlike(tensors);
  std::vector<at::Tensor> flat;
  flat.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) flat.push_back(Hold(tensor).reshape(-1));
  return Hold(at::cat(flat));
}

at::Tensor WorkState::Out(const at::Tensor& tensor) {
  AddResult(tensor);
  at::Tensor dense = In(tensor);
  if (!dense.is_same(tensor)) Afterwards([tensor, dense] { tensor.copy_(dense); });
  return dense;
}

at::Tensor WorkState::Out(const std::vector<at::Tensor>& tensors) {
  CheckAlike(tensors);
  int64_t count = 0;
  for (const at::Tensor& tensor : tensors) {
    Hold(tensor);
    AddResult(tensor);
    count += tensor.numel();
  }
  at::Tensor flat = Hold(at::empty({count}, tensors[0].options().device(device_)));
  Afterwards([tensors, flat] {
    int64_t start = 0;
    for (const at::Tensor& tensor : tensors) {
      tensor.copy_(flat.narrow(0, start, tensor.numel()).view(tensor.sizes()));
      start += tensor.numel();
    }
  });
  return flat;
}

void WorkState::RunEpilogue() {
  const c10::InferenceMode any_tensor_may_be_written;
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  for (const auto& step : epilogue_) step();
}

void WorkState::OnSideStream(const std::function<void(c10::Stream)>& work) {
  const c10::Stream side = c10::impl::VirtualGuardImpl(device_.type())
                               .getStreamFromGlobalPool(device_, /*isHighPriority=*/true);
  const c10::StreamGuard guard(side);
  for (fusecomm_request* request : requests_)
    Check(fusecomm_stream_wait(request, CurrentStream(device_)));
  if (copied_) copied_->block(side);
  work(side);
}

void WorkState::Launch() {
  // On a GPU the span is that of enqueueing, and the profiler has the kernels.
  if (end_span_) device_.is_cpu() ? Subscribe() : std::exchange(end_span_, nullptr)();
  if (epilogue_.empty()) return;
  if (device_.is_cpu()) return Subscribe();
  OnSideStream([this](c10::Stream side) {
    RunEpilogue();
    epilogue_.clear();
    for (const at::Tensor& tensor : held_)
      c10::impl::VirtualGuardImpl(device_.type())
          .recordDataPtrOnStream(tensor.storage().data_ptr(), side);
    copied_.emplace(device_.type()).record(side);
  });
}

void WorkState::Subscribe() {
  if (subscribed_.exchange(true)) return;
  for (fusecomm_request* request : requests_)
    Check(fusecomm_on_completion(request, OnCompletion,
                                 new std::shared_ptr<WorkState>(shared_from_this())));
}

void WorkState::Abandon() {
  if (waited_) return;
  // A call that was refused halfway has some requests, and no result.
  if (std::erase(requests_, nullptr) > 0) epilogue_.clear();
  try {
    Subscribe();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
    // A forked child has nothing to keep.
  }
}

void WorkState::OnCompletion(fusecomm_status status, const char* message, void* context) {
  const std::unique_ptr<std::shared_ptr<WorkState>> owner(
      static_cast<std::shared_ptr<WorkState>*>(context));
  WorkState& state = **owner;
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(in_callback, true)] { in_callback = outer; });
  std::unique_lock lock(state.mutex_);
  if (status != FUSECOMM_OK && !state.failure_) state.failure_ = FailureOf(status, message);
  state.has_timed_out_ |= status == FUSECOMM_TIMEOUT;
  const bool last = ++state.completions_ == state.requests_.size();
  try {
    if (last && !state.failure_) state.RunEpilogue();
  } catch (const std::exception&) {
    state.failure_ = std::current_exception();
  }
  const bool has_future = state.future_ != nullptr && state.device_.is_cpu();
  const bool has_future_result = state.future_result_ != nullptr;
  lock.unlock();
  if (last && state.end_span_) state.end_span_();
  if (last && has_future) state.CompleteFuture();
  if (last && has_future_result) state.CompleteFutureResult();
  FinishedWorks::Add(std::move(*owner));
}

void WorkState::CompleteFuture() {
  if (failure_) return future_->setError(failure_);
  future_->markCompleted(results_);
}

void WorkState::CompleteFutureResult() {
  using enum c10d::WorkResult;
  future_result_->markCompleted(static_cast<int64_t>(has_timed_out_ ? TIMEOUT
                                                     : failure_     ? COMM_ERROR
                                                                    : SUCCESS));
}

c10::intrusive_ptr<c10::ivalue::Future> WorkState::FutureResult() {
  std::unique_lock lock(mutex_);
  if (future_result_ != nullptr) return future_result_;
  future_result_ = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  const bool complete = completions_ == requests_.size();
  lock.unlock();
  complete ? CompleteFutureResult() : Subscribe();
  return future_result_;
}

bool WorkState::Excuse(fusecomm_status status) {
  if (!excuses_loss_ || !IsLoss(status)) return false;
  Excuses::were_used = was_excused_ = true;
  const c10::InferenceMode any_tensor_may_be_written;
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  for (const at::Tensor& result : results_) {
    if (result.is_floating_point() && !result.is_sparse()) result.fill_(NAN);
  }
  return true;
}

void WorkState::WaitOnHost(std::chrono::milliseconds timeout) {
  const bool limited = timeout.count() > 0;
  const Clock::time_point deadline = limited ? Clock::now() + timeout : Clock::time_point();
  const auto slice = [&] {
    if (!limited) return kSecondsBetweenSignalChecks;
    return std::clamp(std::chrono::duration<double>(deadline - Clock::now()).count(), 0.0,
                      kSecondsBetweenSignalChecks);
  };
  for (fusecomm_request* request : requests_) {
    fusecomm_status status = FUSECOMM_OK;
    while ((status = fusecomm_wait_for(request, slice())) == FUSECOMM_PENDING) {
      if (slice() == 0)
        std::rethrow_exception(FailureOf(
            FUSECOMM_TIMEOUT,
            c10::str("the wait timed out after ", timeout.count(), " ms; the operation goes on")
                .c_str()));
      CheckSignals();
    }
    if (!Excuse(status)) Check(status);
  }
  waited_ = true;
}

// Then the allocator may have the tensors back, as after ProcessGroupNCCL's synchronizeStream. The
// peak memory of FSDP2 depends on it.
void WorkState::WaitOnStream() {
  const c10::impl::VirtualGuardImpl runtime(device_.type());
  const c10::Stream current = runtime.getStream(device_);
  for (fusecomm_request* request : requests_) {
    const fusecomm_status status = fusecomm_stream_wait(request, CurrentStream(device_));
    if (!Excuse(status)) Check(status);
  }
  if (copied_) copied_->block(current);
  std::vector<at::Tensor> held;
  {
    const std::scoped_lock lock(mutex_);
    held.swap(held_);
  }
  for (; !held.empty(); held.pop_back()) {
    // What only we hold may come from another stream's pool.
    if (held.back().use_count() == 1)
      runtime.recordDataPtrOnStream(held.back().storage().data_ptr(), current);
  }
  waited_ = true;
}

void WorkState::Wait(std::chrono::milliseconds timeout) {
  if (device_.is_cpu() || timeout.count() > 0) WaitOnHost(timeout);
  if (!device_.is_cpu()) WaitOnStream();
  if (!subscribed_ || was_excused_) return;
  FinishedWorks::Clear();
  if (const std::exception_ptr failed = failure()) std::rethrow_exception(failed);
}

bool WorkState::IsDone() {
  for (fusecomm_request* request : requests_) {
    int done = 0;
    if (const fusecomm_status status = fusecomm_test(request, &done); status != FUSECOMM_OK) {
      const std::scoped_lock lock(mutex_);
      if (!failure_) failure_ = FailureOf(status, fusecomm_last_error());
    }
    if (done == 0) return false;
  }
  return !copied_ || copied_->query();
}

std::exception_ptr WorkState::failure() {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

c10::intrusive_ptr<c10::ivalue::Future> WorkState::Future() {
  std::unique_lock lock(mutex_);
  if (future_ != nullptr) return future_;
  future_ = c10::make_intrusive<c10::ivalue::Future>(
      c10::ListType::create(c10::TensorType::get()),
      device_.is_cpu() ? std::vector<at::Device>() : std::vector{device_});
  // On a GPU a future is complete at once, and makes its users' streams wait.
  const bool complete = completions_ == requests_.size();
  lock.unlock();
  if (!device_.is_cpu()) {
    OnSideStream([this](c10::Stream) { CompleteFuture(); });
  } else if (complete) {
    CompleteFuture();
  } else {
    Subscribe();
    // A callback that went on to wait for the future would stop the thread that must complete it.
    for (size_t i = 0; in_callback && i < requests_.size(); ++i)
      fusecomm_wait_for(requests_[i], INFINITY);
  }
  return future_;
}

}  // namespace fusecomm::pytorch
