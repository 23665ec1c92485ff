// The memory that `bench` and `sync` work on, on the host or on a device.
#pragma once

#include <cstddef>
#include <memory>

#include "fusecomm.hpp"

namespace fusecomm::tools {

// Collective. The functions below then use the communicator's GPU, and its default stream.
void OpenGpu(fusecomm_comm* comm);

// Returns when the copy is done.
void WriteMemory(fusecomm_memory memory, std::byte* target, const std::byte* host_source,
                 size_t bytes);

// The same bytes on the host: `source` itself, or a copy that lasts until the next call.
const std::byte* ReadMemory(fusecomm_memory memory, const std::byte* source, size_t bytes);

// malloc's memory, unless `bucket` or on a device: then from fusecomm_alloc, which is
// collective.
std::shared_ptr<std::byte> AllocateBuffer(fusecomm_comm* comm, size_t bytes, fusecomm_memory memory,
                                          bool bucket);

inline constexpr size_t kBenchPageBytes = 4096;
// Where glibc's malloc, and so NumPy, puts a large buffer.
inline constexpr size_t kMallocOffset = 16;

// The same, starting `offset` bytes after the start of a page.
std::shared_ptr<std::byte> AllocateBufferAt(size_t offset, fusecomm_comm* comm, size_t bytes,
                                            fusecomm_memory memory, bool bucket);

// Throws if `bytes` for each of `local_ranks` do not fit in this machine's memory.
void RequireHostMemory(size_t bytes, int local_ranks);

}  // namespace fusecomm::tools
