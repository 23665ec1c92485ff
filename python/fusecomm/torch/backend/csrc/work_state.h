// One call of PyTorch's in flight: its requests, the tensors that they use, and what remains to be
// copied when they are done.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <c10/core/Event.h>

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "fusecomm.h"

namespace fusecomm::pytorch {

// Throws torch.distributed.DistBackendError with the library's text.
void Check(fusecomm_status status);

// Throws what Python's handler of a pending signal does, such as KeyboardInterrupt.
void CheckSignals();

// The current cudaStream_t, or null for the CPU.
void* CurrentStream(at::Device device);

// Begins a span of torch.profiler, and returns what ends it, on any thread.
std::function<void()> StartSpan(const std::string& title, at::TensorList tensors);

class WorkState : public std::enable_shared_from_this<WorkState> {
 public:
  // With `stages_on_host`, the buffers of tensors on a GPU are copies in host memory.
  explicit WorkState(bool stages_on_host = false);
  ~WorkState();
  WorkState(const WorkState&) = delete;

  // ---- Before Launch. The buffers are dense, and lists lie end to end. ----

  at::Tensor In(const at::Tensor& tensor);
  at::Tensor In(const std::vector<at::Tensor>& tensors);
  at::Tensor Out(const at::Tensor& tensor);
  at::Tensor Out(const std::vector<at::Tensor>& tensors);
  void Afterwards(std::function<void()> step) { epilogue_.push_back(std::move(step)); }
  void FirstAfterwards(std::function<void()> step) {
    epilogue_.insert(epilogue_.begin(), std::move(step));
  }
  void AddResult(const at::Tensor& tensor) { results_.push_back(tensor); }
  fusecomm_request** NextRequest() { return &requests_.emplace_back(); }
  fusecomm_receipt* receipt() { return &receipt_; }
  at::Device device() const { return device_; }

  // Shows it in torch.profiler, from its first tensor on.
  void Profile(std::string title) { title_ = std::move(title); }
  void BeginSpan(at::TensorList tensors);

  void ExcuseLoss() { excuses_loss_ = true; }

  void Launch();

  // ---- After it. ----

  // On a GPU it is the current stream that waits, unless there is a timeout.
  void Wait(std::chrono::milliseconds timeout);
  bool IsDone();
  std::exception_ptr failure();
  const std::vector<at::Tensor>& results() const { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> Future();
  // Of a c10d::WorkResult. Also on a GPU, it completes only when the work has ended.
  c10::intrusive_ptr<c10::ivalue::Future> FutureResult();

  // For when nobody holds it any more: it then lasts until the library has let go of its tensors.
  void Abandon();

 private:
  static void OnCompletion(fusecomm_status status, const char* message, void* context);
  at::Tensor Hold(const at::Tensor& tensor);
  void Subscribe();
  void CompleteFuture();
  void CompleteFutureResult();
  void RunEpilogue();
  bool Excuse(fusecomm_status status);
  void WaitOnHost(std::chrono::milliseconds timeout);
  void WaitOnStream();
  void OnSideStream(const std::function<void(c10::Stream)>& work);

  const bool stages_on_host_;
  at::Device device_ = at::kCPU;
  std::vector<fusecomm_request*> requests_;
  std::vector<at::Tensor> held_;
  std::vector<at::Tensor> results_;
  std::vector<std::function<void()>> epilogue_;
  std::string title_;
  std::function<void()> end_span_;
  fusecomm_receipt receipt_{};
  std::optional<c10::Event> copied_;  // On a GPU, after the epilogue.

  std::atomic<bool> subscribed_ = false;
  std::atomic<bool> waited_ = false;
  std::mutex mutex_;
  size_t completions_ = 0;
  std::exception_ptr failure_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  c10::intrusive_ptr<c10::ivalue::Future> future_result_;
  bool has_timed_out_ = false;
  bool excuses_loss_ = false;
  bool was_excused_ = false;
};

}  // namespace fusecomm::pytorch
