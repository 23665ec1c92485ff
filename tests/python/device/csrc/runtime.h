// A PrivateUse1 device for PyTorch on the CUDA double: its streams, events and memory.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace fusecomm::test_device {

inline constexpr auto kType = c10::DeviceType::PrivateUse1;

// On the current stream. It runs only when something waits for it, on any thread.
void Launch(std::function<void()> kernel);
void SynchronizeCurrentStream();
// A CPU tensor on the same bytes, for a kernel. Like one, it keeps nothing alive.
at::Tensor Reach(const at::Tensor& tensor);

// A caching allocator, which gives a block to its stream again as soon as it is dropped.
c10::Allocator* Allocator();
void RecordStream(const c10::DataPtr& data, c10::Stream stream);
void ResizeStorage(const c10::Storage& storage, size_t bytes);

}  // namespace fusecomm::test_device
