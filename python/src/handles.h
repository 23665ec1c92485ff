// The handles that several bindings share.
#pragma once

#include <cmath>

#include "python/src/boundary.h"

namespace fusecomm::python {

// After close() it is null, which the library refuses.
class Comm {
 public:
  explicit Comm(fusecomm_comm* owned) : pointer_(owned) {}
  Comm(fusecomm_comm* borrowed, nb::object owner) : pointer_(borrowed), owner_(std::move(owner)) {}
  Comm(Comm&& other) noexcept : pointer_(other.Release()), owner_(std::move(other.owner_)) {}
  ~Comm() { Close(); }

  static std::optional<Comm> IfAny(fusecomm_comm* owned) {
    return owned != nullptr ? std::optional<Comm>(owned) : std::nullopt;
  }

  fusecomm_comm* get() const { return pointer_; }
  fusecomm_comm* Release() { return std::exchange(pointer_, nullptr); }
  fusecomm_status Close(double patience = INFINITY) {
    fusecomm_comm* const ending = Release();
    if (ending == nullptr || owner_.is_valid()) return FUSECOMM_OK;
    return WithoutGil(fusecomm_comm_destroy_within, ending, patience);
  }

 private:
  fusecomm_comm* pointer_;
  nb::object owner_;
};

struct Request {
  static std::optional<Request> IfAny(fusecomm_request* owned) {
    if (owned == nullptr) return std::nullopt;
    return Request{decltype(handle)(owned)};
  }

  Handle<fusecomm_request, fusecomm_request_release> handle;
};

struct Sync {
  nb::object comm;  // It must end last.
  Handle<fusecomm_sync, fusecomm_sync_destroy> handle;
};

using Ordinal = std::optional<int>;

inline fusecomm_comm_options OptionsOf(double timeout, Address log, Ordinal gpu) {
  return {.struct_size = sizeof(fusecomm_comm_options),
          .timeout_seconds = timeout,
          .log = fusecomm_log_to_descriptor,
          .log_context = PointerOf(log),
          .gpu = GpuOption(gpu)};
}

// The names of the capsules in which PyTorch's backend and this module pass handles.
inline constexpr const char* kCommCapsule = "fusecomm_comm";
inline constexpr const char* kRequestCapsule = "fusecomm_request";

void BindArithmetic(nb::module_& module);
void BindCollectives(nb::module_& module, nb::class_<Comm>& comm);
void BindGroups(nb::module_& module, nb::class_<Comm>& comm);
void BindInspection(nb::module_& module, nb::class_<Comm>& comm);
void BindMemory(nb::module_& module);
void BindPipeline(nb::module_& module);
void BindRecovery(nb::module_& module, nb::class_<Comm>& comm);
void BindSync(nb::module_& module);

}  // namespace fusecomm::python
