// The Python module, and creating a backend through PyTorch's store.
#include <torch/csrc/utils/pybind.h>

#include <bit>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "backend.h"
#include "training.h"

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

std::pair<fusecomm_status, fusecomm_comm*> CreateCommunicator(c10d::Store& store,
                                                              fusecomm_comm_options options) {
  const WithoutGil without_gil;
  StoreBridge bridge{store};
  const fusecomm_store callbacks{sizeof(callbacks), &bridge, StoreBridge::Set, StoreBridge::Get};
  options.store = &callbacks;
  fusecomm_comm* comm = nullptr;
  const fusecomm_status status = fusecomm_comm_create(&options, &comm);
  // The death of the rank that served the store says more than the store's own error.
  if (status != FUSECOMM_OK && status != FUSECOMM_PEER_LOST && bridge.failure)
    std::rethrow_exception(bridge.failure);
  return {status, comm};
}

c10::intrusive_ptr<Backend> CreateBackend(c10d::Store& store, int rank, int size,
                                          int64_t timeout_ms, const GroupOptions& asked, int gpu,
                                          bool has_gpu, intptr_t log) {
  const auto [status, comm] =
      CreateCommunicator(store, {.struct_size = sizeof(fusecomm_comm_options),
                                 .rank = rank,
                                 .world_size = size,
                                 .timeout_seconds = static_cast<double>(timeout_ms) / 1000,
                                 .log = fusecomm_log_to_descriptor,
                                 .log_context = std::bit_cast<void*>(log),
                                 .gpu = FUSECOMM_GPU(gpu),
                                 .sharp = asked.sharp,
                                 .reproducible = asked.reproducible ? 1 : 0});
  Check(status);
  return c10::make_intrusive<Backend>(comm, std::chrono::milliseconds(timeout_ms),
                                      asked.reproducible, has_gpu);
}

// Python passes pointers as numbers.
std::pair<fusecomm_status, uintptr_t> CreateForPython(c10d::Store& store, uintptr_t options) {
  const auto [status, comm] =
      CreateCommunicator(store, *std::bit_cast<const fusecomm_comm_options*>(options));
  return {status, reinterpret_cast<uintptr_t>(comm)};
}

}  // namespace
}  // namespace fusecomm::pytorch

PYBIND11_MODULE(fusecomm_backend, module) {
  using fusecomm::pytorch::Backend;
  using fusecomm::pytorch::GroupOptions;
  pybind11::class_<GroupOptions, c10d::Backend::Options, c10::intrusive_ptr<GroupOptions>>(
      module, "Options")
      .def(pybind11::init<fusecomm_sharp, bool>())
      .def("__deepcopy__", [](const GroupOptions& options, const pybind11::dict& /*memo*/) {
        return c10::make_intrusive<GroupOptions>(options);
      });
  // PyTorch's Python code expects these of a backend, but binds them only for its own.
  pybind11::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "FusecommBackend")
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def("perform_nocolor_split",
           [](const Backend& /*backend*/, const pybind11::object& /*device*/) {})
      .def("_is_initialized", [](const Backend& /*backend*/) { return true; })
      .def_property_readonly("communicator", [](const Backend& backend) {
        return reinterpret_cast<uintptr_t>(backend.Comm());
      });
  module.def("create", fusecomm::pytorch::CreateBackend);
  module.def("create_communicator", fusecomm::pytorch::CreateForPython);
  fusecomm::pytorch::BindTraining(module);
}
