#include "tensors.h"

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

void ProfileRequest(const std::string& title, const pybind11::capsule& lent) {
  using End = std::function<void()>;
  End end = StartSpan(title, {});
  if (!end) return;
  const auto on_completion = [](fusecomm_status /*status*/, const char* /*message*/,
                                void* context) {
    (*std::unique_ptr<End>(static_cast<End*>(context)))();
  };
  auto* const request = lent.get_pointer<fusecomm_request>();
  const WithoutGil without_gil;
  Check(fusecomm_on_completion(request, on_completion, new End(std::move(end))));
}

}  // namespace

void BindTensors(pybind11::module_& module) {
  module.def("bytes_at", BytesAt);
  module.def("move_to_own_memory", MoveToOwnMemory);
  module.def("profile_request", ProfileRequest);
}

}  // namespace fusecomm::pytorch
