#include "comm/backend/shm/backend.h"

#include "comm/memory/host/copy_list.h"

namespace fusecomm::shm {

Task SharedMemoryBackend::Run(const Operation& operation) {
  return operation.options->has_copies() ? RunBetweenCopies(operation)
                                         : RunCollective(*operation.call, operation.sequence);
}

[[gnu::flatten]] bool SharedMemoryBackend::BeginSmall(const Operation& operation) {
  return !operation.options->has_copies() &&
         host_.collectives.one_shot().Begin(*operation.call, operation.sequence);
}

[[gnu::flatten]] Task SharedMemoryBackend::FinishSmall(const Operation& operation, int polls) {
  // Waking sleepers takes a fence, which costs nothing while this rank waits anyway.
  for (bool first = true; !host_.group.AllAgree(); first = false) {
    if (first) Notify();
    if (--polls <= 0 || !host_.health.ok()) return host_.collectives.FinishOneShot(*operation.call);
  }
  host_.collectives.one_shot().Finish(*operation.call);
  return {};
}

Task SharedMemoryBackend::RunBetweenCopies(const Operation& operation) {
  const CallOptions& options = *operation.options;
  if (options.before != nullptr) co_await kernels::RunCopies(*options.before);
  co_await RunCollective(*operation.call, operation.sequence);
  if (options.after != nullptr) co_await kernels::RunCopies(*options.after);
}

}  // namespace fusecomm::shm
