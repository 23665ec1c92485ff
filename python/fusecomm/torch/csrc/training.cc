#include "training.h"

#include <ATen/ops/from_blob.h>
#include <torch/csrc/utils/pybind.h>

#include <bit>

#include "work.h"

namespace fusecomm::pytorch {
namespace {

at::Tensor BytesAt(uintptr_t address, int64_t size, at::Device device, pybind11::object owner) {
  const auto let_go = [held = owner.release().ptr()](void* /*data*/) {
    if (Py_IsInitialized() == 0) return;
    const pybind11::gil_scoped_acquire gil;
    Py_DECREF(held);
  };
  return at::from_blob(std::bit_cast<void*>(address), {size}, let_go,
                       at::device(device).dtype(at::kByte), device);
}

// All tensors on that storage keep their values, in memory of their own.
void MoveToOwnMemory(const at::Tensor& dense) {
  const at::Tensor copy = dense.clone();
  dense.storage().set_data_ptr_noswap(copy.storage().set_data_ptr({nullptr, dense.device()}));
}

// A ctypes callback would lose a KeyboardInterrupt that comes before its first line.
struct Stage {
  pybind11::function forward;
  pybind11::function backward;
  pybind11::function backward_weights;
  std::exception_ptr failure;
  std::string reason;

  template <pybind11::function Stage::* kPass>
  static int Run(void* context, fusecomm_turn* turn) {
    Stage& stage = *static_cast<Stage*>(context);
    const pybind11::gil_scoped_acquire gil;
    try {
      (stage.*kPass)(reinterpret_cast<uintptr_t>(turn));
      return 0;
    } catch (const std::exception& error) {
      stage.failure = std::current_exception();
      const std::string_view with_traceback = error.what();
      stage.reason = with_traceback.substr(0, with_traceback.find('\n'));
      turn->error = stage.reason.c_str();
      return 1;
    }
  }
};

std::pair<fusecomm_status, double> RunPipeline(uintptr_t pipeline, bool training,
                                               pybind11::function forward,
                                               pybind11::function backward,
                                               pybind11::function backward_weights) {
  Stage stage{std::move(forward), std::move(backward), std::move(backward_weights)};
  const fusecomm_pipeline_work work{.struct_size = sizeof(work),
                                    .context = &stage,
                                    .forward = Stage::Run<&Stage::forward>,
                                    .backward = Stage::Run<&Stage::backward>,
                                    .backward_weights = Stage::Run<&Stage::backward_weights>};
  std::pair<fusecomm_status, double> result;
  {
    const WithoutGil without_gil;
    result.first = (training ? fusecomm_pipeline_train : fusecomm_pipeline_evaluate)(
        std::bit_cast<fusecomm_pipeline*>(pipeline), &work, &result.second);
  }
  if (stage.failure) std::rethrow_exception(stage.failure);
  return result;
}

void ProfileRequest(const std::string& title, uintptr_t request) {
  using End = std::function<void()>;
  End end = StartSpan(title, {});
  if (!end) return;
  const auto on_completion = [](fusecomm_status /*status*/, const char* /*message*/,
                                void* context) {
    (*std::unique_ptr<End>(static_cast<End*>(context)))();
  };
  const WithoutGil without_gil;
  Check(fusecomm_on_completion(std::bit_cast<fusecomm_request*>(request), on_completion,
                               new End(std::move(end))));
}

}  // namespace

void BindTraining(pybind11::module_& module) {
  module.def("bytes_at", BytesAt);
  module.def("move_to_own_memory", MoveToOwnMemory);
  module.def("profile_request", ProfileRequest);
  module.def("run_pipeline", RunPipeline);
}

}  // namespace fusecomm::pytorch
