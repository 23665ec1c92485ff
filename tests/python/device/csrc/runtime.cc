#include "runtime.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <bit>
#include <map>

namespace fusecomm::test_device {
namespace {

const c10::Device kDevice(kType, 0);
thread_local c10::StreamId current_stream = 0;

void* Symbol(const char* name) {
  static void* const library = dlopen(std::getenv("FUSECOMM_CUDA_LIBRARY"), RTLD_NOW);
  thread_local const int has_context =
      reinterpret_cast<int (*)(void*)>(dlsym(library, "cuCtxPushCurrent_v2"))(nullptr);
  return has_context == 0 ? dlsym(library, name) : nullptr;
}

template <typename Result = int, typename... Arguments>
Result Call(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(Symbol(name))(arguments...);
}

template <typename... Arguments>
void Require(const char* name, Arguments... arguments) {
  const int result = Call(name, arguments...);
  TORCH_CHECK(result == 0, name, " gives CUDA error ", result);
}

c10::Stream StreamOf(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

c10::Stream NewStream() {
  c10::StreamId id = 0;
  Require("cuStreamCreateWithPriority", &id, 1, 0);
  return StreamOf(id);
}

void Record(void** event, c10::StreamId stream) {
  if (*event == nullptr) Require("cuEventCreate", event, 0);
  Require("cuEventRecord", *event, stream);
}

class CachingAllocator final : public c10::Allocator {
 public:
  static CachingAllocator& Get() {
    static auto& allocator = *new CachingAllocator;
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, kDevice};
    const std::scoped_lock lock(mutex_);
    const auto is_free = [&](const auto& entry) {
      const Block& block = entry.second;
      return !block.used && block.bytes == bytes && block.stream == current_stream &&
             std::ranges::all_of(block.events,
                                 [](void* event) { return Call("cuEventQuery", event) == 0; });
    };
    const auto found = std::ranges::find_if(blocks_, is_free);
    void* data = found != blocks_.end() ? found->first : nullptr;
    if (data == nullptr) {
      Require("cuMemAlloc_v2", &data, bytes);
      reserved += bytes;
    }
    blocks_[data] = {bytes, current_stream};
    return {data, data, Drop, kDevice};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    Require("cuMemcpyAsync", target, source, bytes, current_stream);
  }

  void RecordStream(const c10::DataPtr& data, c10::StreamId stream) {
    const std::scoped_lock lock(mutex_);
    if (data.get_deleter() == Drop && blocks_.at(data.get()).stream != stream)
      blocks_.at(data.get()).other_streams.push_back(stream);
  }

  size_t reserved = 0;

 private:
  struct Block {
    size_t bytes;
    c10::StreamId stream;
    bool used = true;
    std::vector<c10::StreamId> other_streams;
    std::vector<void*> events;
  };

  static void Drop(void* data) {
    const std::scoped_lock lock(Get().mutex_);
    Block& block = Get().blocks_.at(data);
    block.used = false;
    for (const c10::StreamId stream : block.other_streams)
      Record(&block.events.emplace_back(), stream);
  }

  std::mutex mutex_;
  std::map<void*, Block> blocks_;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return kDevice; }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override {
    Require("cuCtxSynchronize");
  }

  c10::Stream getStream(c10::Device /*device*/) const override { return StreamOf(current_stream); }
  c10::Stream getDefaultStream(c10::Device /*device*/) const override { return StreamOf(0); }
  c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return NewStream();
  }
  c10::Stream getStreamFromGlobalPool(c10::Device /*device*/, bool /*urgent*/) const override {
    return NewStream();
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return StreamOf(std::exchange(current_stream, stream.id()));
  }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    return std::bit_cast<void*>(stream.id());
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Require("cuStreamSynchronize", stream.id());
  }
  bool isStreamCapturing(const c10::Stream& stream) const override {
    int capturing = 0;
    Require("cuStreamIsCapturing", stream.id(), &capturing);
    return capturing != 0;
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    Record(event, stream.id());
  }
  void block(void* event, const c10::Stream& stream) const override {
    Require("cuStreamWaitEvent", stream.id(), event, 0);
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || Call("cuEventQuery", event) == 0;
  }
  void synchronizeEvent(void* event) const override {
    const c10::Stream waiter = NewStream();
    block(event, waiter);
    synchronizeStream(waiter);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    RecordStream(data, stream);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    ResizeStorage(storage, bytes);
  }
};

void Capture(const pybind11::function& body, int replays) {
  void* graph = nullptr;
  void* executable = nullptr;
  Require("cuStreamBeginCapture_v2", current_stream, 0);
  body();
  Require("cuStreamEndCapture", current_stream, &graph);
  Require("cuGraphInstantiateWithFlags", &executable, graph, 0ULL);
  for (int replay = 0; replay < replays; ++replay)
    Require("cuGraphLaunch", executable, current_stream);
}

void LaunchStep(const std::function<bool()>& step) {
  Call<void>("fusecomm_doubles_launch", current_stream, nullptr, &step);
}

}  // namespace

void Launch(std::function<void()> kernel) {
  LaunchStep([kernel = std::move(kernel)] {
    kernel();
    return true;
  });
}

void SynchronizeCurrentStream() { Require("cuStreamSynchronize", current_stream); }

at::Tensor Reach(const at::Tensor& tensor) {
  void* const data = tensor.numel() == 0
                         ? nullptr
                         : Call<void*>("fusecomm_doubles_reach", tensor.const_data_ptr());
  return at::from_blob(data, tensor.sizes(), tensor.strides(), tensor.dtype());
}

c10::Allocator* Allocator() { return &CachingAllocator::Get(); }

void RecordStream(const c10::DataPtr& data, c10::Stream stream) {
  CachingAllocator::Get().RecordStream(data, stream.id());
}

void ResizeStorage(const c10::Storage& storage, size_t bytes) {
  c10::DataPtr resized = Allocator()->allocate(bytes);
  if (const size_t kept = std::min(bytes, storage.nbytes()); kept > 0)
    Allocator()->copy_data(resized.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(bytes);
}

}  // namespace fusecomm::test_device

PYBIND11_MODULE(fusecomm_test_device, module) {
  using namespace fusecomm::test_device;
  static const c10::impl::DeviceGuardImplRegistrar kGuard(kType, new Guard);
  c10::SetAllocator(kType, Allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  module.def("reserved_bytes", [] { return CachingAllocator::Get().reserved; });
  module.def("calls",
             [](const char* function) { return Call<long>("fusecomm_doubles_calls", function); });
  module.def("capture", Capture);
  module.def("keep_busy", [](int milliseconds) {
    LaunchStep([end = std::chrono::steady_clock::now() + std::chrono::milliseconds(milliseconds)] {
      return std::chrono::steady_clock::now() > end;
    });
  });
}
