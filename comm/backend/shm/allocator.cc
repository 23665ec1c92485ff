#include "comm/backend/shm/allocator.h"

namespace fusecomm::shm {

absl::StatusOr<std::unique_ptr<Allocation>> SharedAllocator::Allocate(ControlGroup& group,
                                                                      size_t bytes) {
  // All ranks see how much memory is free before any of them takes some.
  absl::StatusOr<std::unique_ptr<SharedAllocation>> allocation = host_.arena.Prepare(bytes);
  FUSECOMM_RETURN_IF_ERROR(ShareStatus(group, allocation.status()));
  FUSECOMM_RETURN_IF_ERROR(ShareStatus(group, (*allocation)->Reserve()));
  (*allocation)->registration = register_((*allocation)->memory);
  return allocation;
}

absl::StatusOr<std::shared_ptr<std::byte>> SharedAllocator::AllocateLocally(size_t bytes) {
  const bool may_reuse = host_.segment.StateOf(0).reporter.Read() == 0;
  FUSECOMM_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> memory,
                            host_.arena.AllocateLocally(bytes, may_reuse));
  std::shared_ptr<void> registration = register_({memory.get(), bytes});
  if (registration == nullptr) return memory;
  // A pair's second goes first.
  return std::shared_ptr<std::byte>(
      std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(memory,
                                                                                registration),
      memory.get());
}

absl::StatusOr<std::shared_ptr<std::byte>> SharedAllocator::AllocateForHost(ControlGroup& group,
                                                                            size_t bytes) {
  const bool owns = host_.segment.rank() == 0;
  absl::StatusOr<std::shared_ptr<std::byte>> memory = AllocateLocally(owns ? bytes : 0);
  FUSECOMM_RETURN_IF_ERROR(ShareStatus(group, memory.status()));
  const Place own = host_.arena.Locate(memory->get(), 0).place;
  std::vector<Place> all(group.size());
  FUSECOMM_RETURN_IF_ERROR(group.Run(Call{.collective = Collective::kAllGather,
                                          .in = &own,
                                          .out = all.data(),
                                          .count = sizeof(own),
                                          .label = "fusecomm: a host's memory"}));
  const absl::StatusOr<std::byte*> shared =
      host_.arena.Reach({}, all[host_.local_peers.ranks()[0]]);
  FUSECOMM_RETURN_IF_ERROR(ShareStatus(group, shared.status()));
  // A rank's own allocation keeps every local rank's mapped.
  return std::shared_ptr<std::byte>(*memory, *shared);
}

}  // namespace fusecomm::shm
