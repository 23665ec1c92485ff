#include "comm/backend/shm/backend.h"

#include "comm/memory/host/copy_list.h"

namespace fusecomm::shm {

absl::StatusOr<std::unique_ptr<Allocation>> SharedMemoryBackend::Allocate(ControlGroup& group,
                                                                          size_t bytes) {
  // All ranks see how much memory is free before any of them takes some.
  absl::StatusOr<std::unique_ptr<SharedAllocation>> allocation = host_.arena.Prepare(bytes);
  FUSECOMM_RETURN_IF_ERROR(ShareStatus(group, allocation.status()));
  FUSECOMM_RETURN_IF_ERROR(ShareStatus(group, (*allocation)->Reserve()));
  return allocation;
}

Task SharedMemoryBackend::Run(const Operation& operation) {
  const bool plain = operation.options->before == nullptr && operation.options->after == nullptr;
  return plain ? RunCollective(*operation.call, operation.sequence) : RunBetweenCopies(operation);
}

Task SharedMemoryBackend::RunBetweenCopies(const Operation& operation) {
  const CallOptions& options = *operation.options;
  if (options.before != nullptr) co_await kernels::RunCopies(*options.before);
  co_await RunCollective(*operation.call, operation.sequence);
  if (options.after != nullptr) co_await kernels::RunCopies(*options.after);
}

}  // namespace fusecomm::shm
