// Creates a backend through PyTorch's store.
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "backend.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace fusecomm::pytorch {
namespace {

// Exceptions wait here, since none may cross the C ABI.
struct StoreBridge {
  c10d::Store& store;
  std::exception_ptr failure;

  static int Set(void* context, const char* key, const void* value, size_t bytes) {
    auto& bridge = *static_cast<StoreBridge*>(context);
    try {
      const auto* const first = static_cast<const uint8_t*>(value);
      bridge.store.set(key, std::vector(first, first + bytes));
      return 0;
    } catch (const std::exception&) {
      bridge.failure = std::current_exception();
      return FUSECOMM_STORE_FAILED;
    }
  }

  static int64_t Get(void* context, const char* key, void* value, size_t capacity) {
    auto& bridge = *static_cast<StoreBridge*>(context);
    try {
      CheckSignals();
      if (!bridge.store.check({key})) return FUSECOMM_STORE_MISSING;
      const std::vector<uint8_t> found = bridge.store.get(key);
      if (found.size() <= capacity) std::ranges::copy(found, static_cast<uint8_t*>(value));
      return std::ssize(found);
    } catch (const std::exception&) {
      bridge.failure = std::current_exception();
      return FUSECOMM_STORE_FAILED;
    }
  }
};

c10::intrusive_ptr<Backend> CreateBackend(c10d::Store& store, int rank, int size,
                                          int64_t timeout_ms, int sharp, bool reproducible, int gpu,
                                          bool has_gpu) {
  const WithoutGil without_gil;
  StoreBridge bridge{store};
  const fusecomm_store callbacks{sizeof(callbacks), &bridge, StoreBridge::Set, StoreBridge::Get};
  const fusecomm_comm_options options{.struct_size = sizeof(options),
                                      .rank = rank,
                                      .world_size = size,
                                      .store = &callbacks,
                                      .timeout_seconds = static_cast<double>(timeout_ms) / 1000,
                                      .gpu = FUSECOMM_GPU(gpu),
                                      .sharp = sharp,
                                      .reproducible = reproducible ? 1 : 0};
  fusecomm_comm* comm = nullptr;
  const fusecomm_status status = fusecomm_comm_create(&options, &comm);
  // The death of the rank that served the store says more than the store's own error.
  if (status != FUSECOMM_OK && status != FUSECOMM_PEER_LOST && bridge.failure) {
    std::rethrow_exception(bridge.failure);
  }
  Check(status);
  return c10::make_intrusive<Backend>(comm, std::chrono::milliseconds(timeout_ms), has_gpu);
}

}  // namespace
}  // namespace fusecomm::pytorch

PYBIND11_MODULE(fusecomm_backend, module) {
  using fusecomm::pytorch::Backend;
  // PyTorch's Python code expects `options` of every backend, but binds it only for its own.
  pybind11::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "FusecommBackend")
      .def_property_readonly("options", &Backend::getBackendOptions);
  module.def("create", fusecomm::pytorch::CreateBackend);
}
