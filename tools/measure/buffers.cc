#include "tools/measure/buffers.h"

#include <cstdlib>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "comm/core/text.h"
#include "comm/memory/cuda/gpu.h"
#include "comm/os/machine.h"

namespace fusecomm::tools {

namespace {

const cuda::Gpu* gpu = nullptr;

void CopyWithGpu(std::byte* target, const std::byte* source, size_t bytes) {
  const absl::Status status = gpu->CopyNow(target, source, bytes, nullptr);
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

}  // namespace

void OpenGpu(fusecomm_comm* comm) {
  cpp::Check(fusecomm_comm_open_gpu(comm, -1));
  gpu = cuda::Gpu::Get(cpp::Get(fusecomm_comm_get_info, comm).gpu).value();
}

void WriteMemory(fusecomm_memory memory, std::byte* target, const std::byte* host_source,
                 size_t bytes) {
  if (memory == FUSECOMM_DEVICE) return CopyWithGpu(target, host_source, bytes);
  std::memcpy(target, host_source, bytes);
}

const std::byte* ReadMemory(fusecomm_memory memory, const std::byte* source, size_t bytes) {
  if (memory == FUSECOMM_HOST) return source;
  static std::vector<std::byte> copy;
  copy.resize(std::max(copy.size(), bytes));
  CopyWithGpu(copy.data(), source, bytes);
  return copy.data();
}

std::shared_ptr<std::byte> AllocateBuffer(fusecomm_comm* comm, size_t bytes, fusecomm_memory memory,
                                          bool bucket) {
  if (bucket || memory == FUSECOMM_DEVICE) {
    return std::static_pointer_cast<std::byte>(
        std::shared_ptr<void>(cpp::Allocate(comm, bytes, memory)));
  }
  void* data = std::malloc(bytes + 1);
  if (data == nullptr) throw std::bad_alloc();
  return {static_cast<std::byte*>(data), [](std::byte* owned) { std::free(owned); }};
}

std::shared_ptr<std::byte> AllocateBufferAt(size_t offset, fusecomm_comm* comm, size_t bytes,
                                            fusecomm_memory memory, bool bucket) {
  const std::shared_ptr<std::byte> whole =
      AllocateBuffer(comm, kBenchPageBytes + offset + bytes, memory, bucket);
  const size_t to_page = -reinterpret_cast<uintptr_t>(whole.get()) % kBenchPageBytes;
  return {whole, whole.get() + to_page + offset};
}

void RequireHostMemory(size_t bytes, int local_ranks) {
  const size_t available = AvailableMemoryBytes();
  if (bytes * local_ranks <= available) return;
  throw cpp::Error(FUSECOMM_INVALID_ARGUMENT,
                   absl::StrCat("this needs ", FormatBytes(bytes * local_ranks), " of memory (",
                                FormatBytes(bytes), " for each of ", local_ranks,
                                " local ranks), but ", FormatBytes(available), " are available")
                       .c_str());
}

}  // namespace fusecomm::tools
