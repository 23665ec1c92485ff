// Recycles the buffers of transfers, so that a steady step allocates none.
#pragma once

#include <map>
#include <memory>

#include "comm/core/numbers.h"
#include "comm/memory/memory.h"

namespace fusecomm::pipeline {

class BufferPool {
  using Spares = std::multimap<size_t, std::shared_ptr<std::byte>>;  // By capacity.

 public:
  // Goes back to its pool when it is dropped.
  class Buffer {
   public:
    Buffer() = default;
    Buffer(Spares& home, Spares::node_type memory, size_t bytes)
        : home_(&home), memory_(std::move(memory)), bytes_(bytes) {}
    Buffer(Buffer&&) = default;
    Buffer& operator=(Buffer&&) = default;
    ~Buffer() {
      if (!memory_.empty()) home_->insert(std::move(memory_));
    }

    std::span<std::byte> bytes() const { return {memory_.mapped().get(), bytes_}; }

   private:
    Spares* home_ = nullptr;
    Spares::node_type memory_;
    size_t bytes_ = 0;
  };

  explicit BufferPool(const Memory& memory) : memory_(memory) {}

  absl::StatusOr<Buffer> Take(size_t bytes) {
    if (bytes > kMaxBufferBytes)
      return Invalid("an output of ", bytes, " bytes is over the limit of 2^48");
    auto fitting = spares_.lower_bound(bytes);
    if (fitting == spares_.end()) {
      // Or ever larger shapes would pile up buffers. But a free must not wait for posted recvs.
      if (!spares_.empty() && !memory_.free_may_block()) spares_.erase(spares_.begin());
      const size_t capacity = RoundUp(bytes, std::max<size_t>(std::bit_floor(bytes) / 4, 1));
      FUSECOMM_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> fresh, memory_.Allocate(capacity));
      fitting = spares_.emplace(capacity, std::move(fresh));
    }
    return Buffer(spares_, spares_.extract(fitting), bytes);
  }

 private:
  const Memory& memory_;
  Spares spares_;
};

}  // namespace fusecomm::pipeline
