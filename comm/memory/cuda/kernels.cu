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

}  // namespace fusecomm::cuda
