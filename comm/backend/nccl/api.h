// The functions of NCCL that we use, loaded at run time. They are declared here so that building
// needs no toolkit; the tests compare the declarations with nccl.h.
#pragma once

#include <array>
#include <climits>

#include <optional>
#include <string>

#include "comm/core/dtype.h"
#include "comm/memory/cuda/driver.h"

namespace fusecomm::nccl {

using Comm = void*;
using UniqueId = std::array<char, 128>;

inline constexpr int kInProgress = 7;  // ncclInProgress
inline constexpr int kBytes = 1;       // ncclUint8

// ncclConfig_t of release 2.27. Older releases read its start, and newer ones fill in the rest.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 22700;
  int blocking = 0;
  std::array<int, 3> cluster_size_and_ctas = {INT_MIN, INT_MIN, INT_MIN};
  const char* net_name = nullptr;
  std::array<int, 2> split_share_and_traffic_class = {INT_MIN, INT_MIN};
  const char* comm_name = nullptr;
  int collnet_enable = INT_MIN;
  std::array<int, 3> later_options = {INT_MIN, INT_MIN, INT_MIN};
};

// clang-format off
#define FUSECOMM_NCCL_FUNCTIONS(X) \
  X(ncclAllGather, const void*, void*, size_t, int, Comm, cuda::Stream) \
  X(ncclAllReduce, const void*, void*, size_t, int, int, Comm, cuda::Stream) \
  X(ncclBroadcast, const void*, void*, size_t, int, int, Comm, cuda::Stream) \
  X(ncclCommAbort, Comm) \
  X(ncclCommDeregister, Comm, void*) \
  X(ncclCommDestroy, Comm) \
  X(ncclCommFinalize, Comm) \
  X(ncclCommGetAsyncError, Comm, int*) \
  X(ncclCommInitRankConfig, Comm*, int, UniqueId, int, Config*) \
  X(ncclCommRegister, Comm, void*, size_t, void**) \
  X(ncclGetUniqueId, UniqueId*) \
  X(ncclGetVersion, int*) \
  X(ncclGroupEnd) \
  X(ncclGroupStart) \
  X(ncclMemAlloc, void**, size_t) \
  X(ncclMemFree, void*) \
  X(ncclRecv, void*, size_t, int, int, Comm, cuda::Stream) \
  X(ncclReduce, const void*, void*, size_t, int, int, int, Comm, cuda::Stream) \
  X(ncclReduceScatter, const void*, void*, size_t, int, int, Comm, cuda::Stream) \
  X(ncclSend, const void*, size_t, int, int, Comm, cuda::Stream)
// clang-format on

struct Api {
#define FUSECOMM_DECLARE(function, ...) int (*function)(__VA_ARGS__) = nullptr;  // NOLINT
  FUSECOMM_NCCL_FUNCTIONS(FUSECOMM_DECLARE)
#undef FUSECOMM_DECLARE
  const char* (*error_string)(int) = nullptr;
  const char* (*last_error)(Comm) = nullptr;
  std::string path;
  std::string version;
  int version_code = 0;

  // The libnccl.so.2 that the process already has, or else the one on the library path, or
  // FUSECOMM_NCCL_LIBRARY.
  static absl::StatusOr<const Api*> Get();

  // "In progress" is no failure.
  absl::Status Check(std::string_view attempt, int result) const;
};

// NCCL's numbers, where it reduces the type, and with the results that we promise.
std::optional<int> TypeOf(DType dtype);
std::optional<int> OpOf(Op op, DType dtype);

}  // namespace fusecomm::nccl
