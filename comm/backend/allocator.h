// Where a back end's bucket memory comes from.
#pragma once

#include <map>
#include <memory>

#include "comm/backend/control_collectives.h"
#include "comm/memory/memory.h"

namespace fusecomm {

// This rank's part of some bucket memory. Destroying it frees it, which may take a while.
struct Allocation {
  virtual ~Allocation() = default;
  std::span<std::byte> memory;
};
using Allocations = std::map<const void*, std::unique_ptr<Allocation>>;

// All memory comes zeroed. Only allocations() needs the engine's lock, and the rest must not have
// it.
class Allocator {
 public:
  // Collective the first time. A negative `ordinal` is that of the settings.
  virtual absl::Status Open(int ordinal) = 0;
  // Null until it is open.
  virtual Memory* memory() const = 0;
  // Collective, once it is open.
  virtual absl::StatusOr<std::unique_ptr<Allocation>> Allocate(ControlGroup& group,
                                                               size_t bytes) = 0;
  virtual Allocations& allocations() = 0;

 protected:
  ~Allocator() = default;
};

// What only host memory allows.
class HostAllocator : public Allocator {
 public:
  // Needs no other rank, and may outlast the back end.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> AllocateLocally(size_t bytes) = 0;
  // Collective. Memory that a host's ranks share, and that its first rank owns.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> AllocateForHost(ControlGroup& group,
                                                                     size_t bytes) = 0;

 protected:
  ~HostAllocator() = default;
};

}  // namespace fusecomm
