// The functions of the CUDA driver that we use, loaded at run time. They are declared here so that
// building needs no toolkit; the tests compare the declarations with cuda.h.
#pragma once

#include <cstddef>
#include <string>

#include "comm/os/status.h"

namespace fusecomm::cuda {

using Context = void*;
using Event = void*;
using Function = void*;
using Module = void*;
using Stream = void*;

inline constexpr int kNotReady = 600;           // CUDA_ERROR_NOT_READY
inline constexpr int kOutOfMemory = 2;          // CUDA_ERROR_OUT_OF_MEMORY
inline constexpr int kCapturing = 900;          // CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
inline constexpr unsigned kNonBlocking = 1;     // CU_STREAM_NON_BLOCKING
inline constexpr unsigned kDisableTiming = 2;   // CU_EVENT_DISABLE_TIMING
inline constexpr unsigned kMappedToDevice = 2;  // CU_MEMHOSTALLOC_DEVICEMAP
inline constexpr int kRelaxedCapture = 2;       // CU_STREAM_CAPTURE_MODE_RELAXED

// clang-format off
#define FUSECOMM_CUDA_FUNCTIONS(X) \
  X(cuCtxGetStreamPriorityRange, int*, int*) \
  X(cuCtxPopCurrent_v2, Context*) \
  X(cuCtxPushCurrent_v2, Context) \
  X(cuCtxSynchronize) \
  X(cuDeviceGet, int*, int) \
  X(cuDeviceGetCount, int*) \
  X(cuDevicePrimaryCtxRetain, Context*, int) \
  X(cuDriverGetVersion, int*) \
  X(cuEventCreate, Event*, unsigned) \
  X(cuEventQuery, Event) \
  X(cuEventRecord, Event, Stream) \
  X(cuGetErrorString, int, const char**) \
  X(cuInit, unsigned) \
  X(cuLaunchKernel, Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, Stream, void**, void**) \
  X(cuMemAlloc_v2, void**, size_t) \
  X(cuMemFree_v2, void*) \
  X(cuMemHostAlloc, void**, size_t, unsigned) \
  X(cuMemHostGetDevicePointer_v2, void**, void*, unsigned) \
  X(cuMemcpyAsync, void*, const void*, size_t, Stream) \
  X(cuMemsetD8Async, void*, unsigned char, size_t, Stream) \
  X(cuModuleGetFunction, Function*, Module, const char*) \
  X(cuModuleLoadData, Module*, const void*) \
  X(cuStreamCreateWithPriority, Stream*, unsigned, int) \
  X(cuStreamDestroy_v2, Stream) \
  X(cuStreamIsCapturing, Stream, int*) \
  X(cuStreamSynchronize, Stream) \
  X(cuStreamWaitEvent, Stream, Event, unsigned) \
  X(cuThreadExchangeStreamCaptureMode, int*)
// clang-format on

struct Driver {
#define FUSECOMM_DECLARE(function, ...) int (*function)(__VA_ARGS__) = nullptr;  // NOLINT
  FUSECOMM_CUDA_FUNCTIONS(FUSECOMM_DECLARE)
#undef FUSECOMM_DECLARE
  std::string path;
  std::string version;
  int gpus = 0;

  // Loads and starts libcuda.so.1, or FUSECOMM_CUDA_LIBRARY, the first time. Fails without a GPU.
  static absl::StatusOr<const Driver*> Get();

  absl::Status Check(std::string_view attempt, int result) const;
  // Host memory that the current GPU can reach. It lasts as long as the process.
  absl::Status AllocateMapped(size_t bytes, void** on_host, void** on_device) const;
};

}  // namespace fusecomm::cuda
