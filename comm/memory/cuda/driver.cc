#include "comm/memory/cuda/driver.h"

#include "comm/os/shared_library.h"

namespace fusecomm::cuda {
namespace {

// The first that takes kernel parameters of 32 KiB.
constexpr int kOldestVersion = 12010;

absl::StatusOr<Driver> Load() {
  absl::StatusOr<SharedLibrary> library =
      SharedLibrary::Open("libcuda.so.1", "FUSECOMM_CUDA_LIBRARY");
  if (!library.ok()) return WithContext("there is no NVIDIA driver", library.status());
  Driver driver{.path = library->path()};
#define FUSECOMM_BIND(function, ...) library->Bind(#function, driver.function);
  FUSECOMM_CUDA_FUNCTIONS(FUSECOMM_BIND)
#undef FUSECOMM_BIND
  FUSECOMM_RETURN_IF_ERROR(library->status());

  absl::Status started = driver.Check("start", driver.cuInit(0));
  if (started.ok()) started = driver.Check("count the GPUs", driver.cuDeviceGetCount(&driver.gpus));
  if (driver.gpus == 0)
    return Unsupported("there is no GPU: ",
                       started.ok() ? "the driver lists none" : started.message());
  int version = 0;
  driver.cuDriverGetVersion(&version);
  driver.version = absl::StrCat(version / 1000, ".", version % 1000 / 10);
  if (version < kOldestVersion) {
    return Unsupported("the NVIDIA driver is for CUDA ", driver.version,
                       "; install one for 12.1 or later");
  }
  return driver;
}

}  // namespace

absl::StatusOr<const Driver*> Driver::Get() {
  static const auto& loaded = *new absl::StatusOr<Driver>(Load());
  if (!loaded.ok()) return loaded.status();
  return &*loaded;
}

absl::Status Driver::Check(std::string_view attempt, int result) const {
  if (result == 0) return absl::OkStatus();
  const char* reason = nullptr;
  cuGetErrorString(result, &reason);
  return Error(
      result == kOutOfMemory ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kUnknown,
      "CUDA cannot ", attempt, ": ", reason == nullptr ? "unknown error" : reason, " (", result,
      ")");
}

absl::Status Driver::AllocateMapped(size_t bytes, void** on_host, void** on_device) const {
  FUSECOMM_RETURN_IF_ERROR(
      Check("allocate host memory", cuMemHostAlloc(on_host, bytes, kMappedToDevice)));
  return Check("map host memory", cuMemHostGetDevicePointer_v2(on_device, *on_host, 0));
}

}  // namespace fusecomm::cuda
