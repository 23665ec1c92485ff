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

class Work final : public c10d::Work {
 public:
  Work(int rank, c10d::OpType type) : c10d::Work(rank, type) {}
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

 private:
  std::shared_ptr<WorkState> state_ = std::make_shared<WorkState>();
};

}  // namespace fusecomm::pytorch
