// The kernels' entry points, which launcher.cc finds by name.
#include "comm/memory/cuda/kernel_bodies.h"

namespace fusecomm::cuda {

__device__ Place Here() { return {blockIdx.x, gridDim.x, threadIdx.x}; }

extern "C" __global__ void __launch_bounds__(kThreads)
    CopyShort(const __grid_constant__ ShortTable table) {
  CopyThread(table.head, table.entries.data(), Here());
}

extern "C" __global__ void __launch_bounds__(kThreads)
    CopyLong(const __grid_constant__ LongTable table) {
  CopyThread(table.head, table.entries.data(), Here());
}

extern "C" __global__ void __launch_bounds__(kThreads)
    Reduce(const __grid_constant__ ReduceParams params) {
  ReduceThread(params, Here());
}

extern "C" __global__ void __launch_bounds__(kThreads)
    Squares(const __grid_constant__ ShortTable table, double* sums) {
  SquaresThread(table, sums, Here());
}

__device__ void Guard(const GuardHead& head, const Bytes* outputs) {
  const bool is_first = threadIdx.x == 0;
  if (is_first) {
    while (!MayPass(head)) __nanosleep(200);
    __threadfence_system();
  }
  if (__syncthreads_or(is_first && IsSet(head.failed))) {
    SpoilThread(head, outputs, threadIdx.x);
    __threadfence_system();
    __syncthreads();
  }
  if (is_first) CountPass(head);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    GuardShort(const __grid_constant__ ShortGuard params) {
  Guard(params.head, params.outputs.data());
}

extern "C" __global__ void __launch_bounds__(kThreads)
    GuardLong(const __grid_constant__ LongGuard params) {
  Guard(params.head, params.outputs.data());
}

}  // namespace fusecomm::cuda
