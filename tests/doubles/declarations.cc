// The library declares CUDA and NCCL for itself. This compiles only if the real headers agree.
#include <cuda.h>
#include <nccl.h>

#include <type_traits>

#include "comm/backend/nccl/api.h"
#include "comm/memory/cuda/driver.h"

namespace fusecomm {
namespace {

template <typename... Ours, typename Result, typename... Theirs>
constexpr bool PassAlike(Result (* /*real*/)(Theirs...)) {
  return sizeof(Result) == sizeof(int) &&
         ((sizeof(Ours) == sizeof(Theirs) && std::is_class_v<Ours> == std::is_class_v<Theirs>) &&
          ...);
}

#define FUSECOMM_COMPARE(function, ...) static_assert(PassAlike<__VA_ARGS__>(function));
using namespace cuda;
using namespace nccl;
FUSECOMM_CUDA_FUNCTIONS(FUSECOMM_COMPARE)
FUSECOMM_NCCL_FUNCTIONS(FUSECOMM_COMPARE)

static_assert(cuda::kNotReady == CUDA_ERROR_NOT_READY &&
              cuda::kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(cuda::kNonBlocking == CU_STREAM_NON_BLOCKING &&
              cuda::kDisableTiming == CU_EVENT_DISABLE_TIMING);
static_assert(cuda::kCapturing == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
static_assert(cuda::kMappedToDevice == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(cuda::kRelaxedCapture == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(nccl::kInProgress == ncclInProgress && nccl::kBytes == ncclUint8);
static_assert(offsetof(nccl::Config, blocking) == offsetof(ncclConfig_t, blocking));
static_assert(offsetof(nccl::Config, net_name) == offsetof(ncclConfig_t, netName));
static_assert(offsetof(nccl::Config, comm_name) == offsetof(ncclConfig_t, commName));
static_assert(offsetof(nccl::Config, collnet_enable) == offsetof(ncclConfig_t, collnetEnable));
static_assert(sizeof(nccl::Config) == offsetof(ncclConfig_t, nvlsCTAs) + sizeof(int));

}  // namespace
}  // namespace fusecomm
