// Bucket memory that a host's ranks map from each other.
#pragma once

#include <functional>

#include "comm/backend/allocator.h"
#include "comm/backend/shm/host.h"
#include "comm/memory/host/memory.h"

namespace fusecomm::shm {

class SharedAllocator final : public HostAllocator {
 public:
  // As Transport::Register().
  using Register = std::function<std::shared_ptr<void>(std::span<std::byte> memory)>;

  SharedAllocator(Host& host, Register with_network)
      : host_(host), register_(std::move(with_network)) {}

  absl::Status Open(int /*ordinal*/) override { return absl::OkStatus(); }
  Memory* memory() const override { return &HostMemory(); }
  absl::StatusOr<std::unique_ptr<Allocation>> Allocate(ControlGroup& group, size_t bytes) override;
  absl::StatusOr<std::shared_ptr<std::byte>> AllocateLocally(size_t bytes) override;
  absl::StatusOr<std::shared_ptr<std::byte>> AllocateForHost(ControlGroup& group,
                                                             size_t bytes) override;
  Allocations& allocations() override { return host_.arena.allocations(); }

 private:
  Host& host_;
  const Register register_;
};

}  // namespace fusecomm::shm
