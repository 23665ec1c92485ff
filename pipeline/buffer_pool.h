// Recycles the buffers of transfers, so that a steady step allocates none. Any thread may use it.
#pragma once

#include <bit>
#include <map>
#include <memory>

#include "comm/communicator.h"
#include "comm/core/numbers.h"
#include "comm/os/mutex.h"

namespace fusecomm::pipeline {

class BufferPool {
  using Spares = std::multimap<size_t, std::shared_ptr<std::byte>>;  // By capacity.

 public:
  // Goes back to its pool when it is dropped.
  class Buffer {
   public:
    Buffer() = default;
    Buffer(BufferPool& home, Spares::node_type memory, size_t bytes)
        : home_(&home), memory_(std::move(memory)), bytes_(bytes) {}
    Buffer(Buffer&&) = default;
    Buffer& operator=(Buffer&&) = default;
    ~Buffer() {
      if (memory_.empty()) return;
      const MutexLock lock(home_->mutex_);
      home_->spares_.insert(std::move(memory_));
    }

    // Null until it has memory.
    std::span<std::byte> bytes() const {
      return {memory_.empty() ? nullptr : memory_.mapped().get(), bytes_};
    }

   private:
    BufferPool* home_ = nullptr;
    Spares::node_type memory_;
    size_t bytes_ = 0;
  };

  BufferPool(Communicator& comm, MemoryKind kind) : comm_(comm), kind_(kind) {}

  absl::StatusOr<Buffer> Take(size_t bytes) {
    if (bytes > kMaxBufferBytes)
      return Invalid("an output of ", bytes, " bytes is over the limit of 2^48");
    const MutexLock lock(mutex_);
    auto fitting = spares_.lower_bound(bytes);
    if (fitting == spares_.end()) {
      // Or ever larger shapes would pile up buffers. But a free must not wait for posted recvs.
      if (!spares_.empty() && !memory().free_may_block()) spares_.erase(spares_.begin());
      const size_t capacity = RoundUp(bytes, std::max<size_t>(std::bit_floor(bytes) / 4, 1));
      FUSECOMM_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> fresh,
                                Allocate(std::max<size_t>(capacity, 1)));
      fitting = spares_.emplace(capacity, std::move(fresh));
    }
    return Buffer(*this, spares_.extract(fitting), bytes);
  }

 private:
  // From bucket memory a neighbour takes a message with one copy, while the sender computes.
  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(size_t bytes) {
    if (kind_ == MemoryKind::kHost) {
      if (auto shared = comm_.host_allocator().AllocateLocally(bytes); shared.ok()) return shared;
    }
    return memory().Allocate(bytes);
  }
  Memory& memory() const { return *comm_.AllocatorFor(kind_).memory(); }

  Communicator& comm_;
  const MemoryKind kind_;
  Mutex mutex_;
  Spares spares_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fusecomm::pipeline
