#include "gradients.h"

#include <torch/csrc/utils/pybind.h>

#include <bit>
#include <vector>

namespace fusecomm::pytorch {
namespace {

// With the same keys, it is dense, on the same kind of device, and neither negated nor a wrapper.
bool IsLike(const at::Tensor& gradient, const at::Tensor& view) {
  return gradient.defined() && gradient.key_set() == view.key_set() &&
         gradient.dtype() == view.dtype() && gradient.sizes() == view.sizes() &&
         gradient.strides() == view.strides() && !gradient.requires_grad();
}

// Where the gradient lies, if it is `view` or can be copied there byte by byte. Otherwise 0, as
// when the view's storage has more than its `own_uses` because the user has kept a tensor of it.
uintptr_t AddressToSend(const at::Tensor& parameter, const at::Tensor& view, size_t own_uses) {
  const at::Tensor& gradient = parameter.grad();
  if (!IsLike(gradient, view)) return 0;
  const void* const address = gradient.const_data_ptr();
  const bool may_send = address == view.const_data_ptr() || view.storage().use_count() == own_uses;
  return may_send ? std::bit_cast<uintptr_t>(address) : 0;
}

bool HasAsGradient(const at::Tensor& parameter, const at::Tensor& view) {
  return IsLike(parameter.grad(), view) &&
         parameter.grad().const_data_ptr() == view.const_data_ptr();
}

void SetGradient(const at::Tensor& parameter, const at::Tensor& view) {
  parameter.mutable_grad() = view.detach();
}

// Equal for the same tensors in the same order, until one changes its form or is frozen or thawed.
std::vector<int64_t> FormsOf(const std::vector<at::Tensor>& tensors) {
  std::vector<int64_t> words;
  for (const at::Tensor& each : tensors) {
    words.insert(words.end(),
                 {std::bit_cast<int64_t>(each.unsafeGetTensorImpl()), each.dim(),
                  static_cast<int64_t>(each.scalar_type()), each.requires_grad() ? 1 : 0,
                  static_cast<int64_t>(each.device().type()), each.device().index()});
    if (each.is_nested() || each.layout() != at::kStrided) continue;
    words.insert(words.end(), each.sizes().begin(), each.sizes().end());
    words.insert(words.end(), each.strides().begin(), each.strides().end());
  }
  return words;
}

}  // namespace

void BindGradients(pybind11::module_& module) {
  module.def("address_to_send", AddressToSend);
  module.def("has_as_gradient", HasAsGradient);
  module.def("set_gradient", SetGradient);
  module.def("forms_of", FormsOf);
}

}  // namespace fusecomm::pytorch
