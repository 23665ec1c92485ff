// The handle that PyTorch gets for a call.
#pragma once

#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "work_state.h"

namespace fusecomm::pytorch {

// Python holds the GIL in some calls that may wait for a callback, which may need it.
class WithoutGil {
 public:
  WithoutGil() {
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) release_.emplace();
  }

 private:
  std::optional<pybind11::gil_scoped_release> release_;
};

// NOLINTBEGIN(modernize-use-override): not every release of PyTorch has every one of these.
class Work final : public c10d::Work {
 public:
  Work(int rank, c10d::OpType type, uint64_t sequence, std::chrono::milliseconds timeout,
       bool stages_on_host)
      : c10d::Work(rank, type),
        sequence_(sequence),
        timeout_(timeout),
        state_(std::make_shared<WorkState>(stages_on_host)) {}
  ~Work() override { state_->Abandon(); }

  WorkState& state() const { return *state_; }

  bool wait(std::chrono::milliseconds timeout) override {
    state_->Wait(timeout);
    return true;
  }
  void synchronize() override {
    if (!state_->device().is_cpu()) state_->Wait({});
  }
  // Its base waits for the future, which on a GPU is complete at once.
  void blockCurrentStream() override {
    state_->device().is_cpu() ? c10d::Work::blockCurrentStream() : synchronize();
  }
  bool isCompleted() override {
    const WithoutGil without_gil;
    return state_->IsDone();
  }
  std::exception_ptr exception() const override {
    const WithoutGil without_gil;
    return state_->IsDone() ? state_->failure() : nullptr;
  }
  bool isSuccess() const override { return exception() == nullptr; }
  int sourceRank() const override { return state_->receipt()->source; }
  std::vector<at::Tensor> result() override { return state_->results(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const WithoutGil without_gil;
    return state_->Future();
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    const WithoutGil without_gil;
    return state_->FutureResult();
  }
  bool hasFutureResult() const { return true; }
  uint64_t getSequencenumber() const override { return sequence_; }
  std::chrono::milliseconds getTimeout() const { return timeout_; }

 private:
  const uint64_t sequence_;
  const std::chrono::milliseconds timeout_;
  const std::shared_ptr<WorkState> state_;
};
// NOLINTEND(modernize-use-override)

}  // namespace fusecomm::pytorch
