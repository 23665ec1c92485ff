// The device's operators: views at once, and all else later, as the CPU's kernel.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "runtime.h"

namespace fusecomm::test_device {
namespace {

using c10::IValue;
using Stack = torch::jit::Stack;
using Tensors = std::vector<at::Tensor>;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor Empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, Allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor EmptyStrided(at::IntArrayRef sizes, at::IntArrayRef strides,
                        std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                        std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(sizes, strides, Allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

const at::Tensor& Resize(const at::Tensor& tensor, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) ResizeStorage(tensor.storage(), bytes);
  return tensor;
}

// A kernel's arguments from the host are copied at its launch.
at::Tensor ForKernel(const at::Tensor& tensor) {
  if (tensor.is_privateuseone()) return Reach(tensor);
  at::Tensor copy = tensor.detach().clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

void LaunchOnCpu(std::function<void()> kernel) {
  Launch([kernel = std::move(kernel)] {
    const c10::impl::ForceDispatchKeyGuard on_any_thread(
        c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
        c10::autograd_dispatch_keyset | c10::default_excluded_set);
    kernel();
  });
}

at::Tensor Copy(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  LaunchOnCpu([from = ForKernel(source),
               to = target.is_cpu() ? target.variable_data() : Reach(target)] { to.copy_(from); });
  if (!non_blocking && (source.is_cpu() || target.is_cpu())) SynchronizeCurrentStream();
  return target;
}

template <typename Change>
IValue Map(const IValue& value, Change change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (value.isDevice()) return at::Device(at::kCPU);
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(Map(item, change));
  return list;
}

template <typename Change>
Stack MapAll(Stack values, Change change) {
  for (IValue& value : values) value = Map(value, change);
  return values;
}

Tensors TensorsIn(const Stack& values) {
  Tensors tensors;
  MapAll(values, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

// A trial on copies gives the outputs' shapes. They are zeros, unless the shapes depend on values.
void Fallback(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const bool needs_values =
      op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  if (needs_values) SynchronizeCurrentStream();
  Stack results = MapAll(arguments, [&](const at::Tensor& tensor) {
    if (tensor.is_cpu()) return ForKernel(tensor);
    return needs_values ? Reach(tensor).clone() : Reach(tensor).clone().zero_();
  });
  const Tensors tried = TensorsIn(results);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &results);
  const Tensors given = TensorsIn(arguments);
  for (size_t i = 0; i < given.size(); ++i) Resize(given[i], tried[i].sizes(), {});

  Tensors outputs;
  for (const IValue& result : MapAll(results, [&](const at::Tensor& tensor) {
         const auto same = std::ranges::find_if(
             tried, [&](const at::Tensor& each) { return each.is_same(tensor); });
         if (same != tried.end()) {
           outputs.emplace_back();
           return given[same - tried.begin()];
         }
         at::Tensor output =
             EmptyStrided(tensor.sizes(), tensor.strides(), tensor.scalar_type(), {}, {}, {});
         outputs.push_back(Reach(output));
         return output;
       })) {
    stack->push_back(result);
  }
  LaunchOnCpu([op, outputs, reached = MapAll(arguments, ForKernel)] {
    // Some kernels resize an `out` on their way.
    Stack run = reached;
    const std::vector<c10::Argument>& declared = op.schema().arguments();
    const auto is_out = [&](size_t i) { return declared[i].is_out() && run[i].isTensor(); };
    for (size_t i = 0; i < run.size(); ++i) {
      if (is_out(i)) run[i] = run[i].toTensor().clone();
    }
    Stack values = run;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &values);
    for (size_t i = 0; i < run.size(); ++i) {
      if (is_out(i)) reached[i].toTensor().copy_(run[i].toTensor());
    }
    const Tensors computed = TensorsIn(values);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i].defined()) outputs[i].copy_(computed[i]);
    }
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("resize_", Resize);
  library.impl("_copy_from", Copy);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("record_stream", [](at::Tensor& tensor, at::Stream stream) {
    RecordStream(tensor.storage().data_ptr(), stream);
  });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<Fallback>());
}

}  // namespace fusecomm::test_device
