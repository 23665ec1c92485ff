// The handle that PyTorch gets for a flight.
#pragma once

#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "flight.h"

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
  ~Work() override { flight_->Abandon(); }

  Flight& flight() const { return *flight_; }

  bool wait(std::chrono::milliseconds timeout) override {
    flight_->Wait(timeout);
    return true;
  }
  void synchronize() override {
    if (!flight_->device().is_cpu()) flight_->Wait({});
  }
  bool isCompleted() override {
    const WithoutGil without_gil;
    return flight_->IsDone();
  }
  std::exception_ptr exception() const override {
    const WithoutGil without_gil;
    return flight_->IsDone() ? flight_->failure() : nullptr;
  }
  bool isSuccess() const override { return exception() == nullptr; }
  int sourceRank() const override { return flight_->receipt()->source; }
  std::vector<at::Tensor> result() override { return flight_->results(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const WithoutGil without_gil;
    return flight_->Future();
  }

 private:
  std::shared_ptr<Flight> flight_ = std::make_shared<Flight>();
};

}  // namespace fusecomm::pytorch
