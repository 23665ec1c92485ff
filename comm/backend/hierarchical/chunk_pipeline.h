// Overlaps the levels of a large collective. It is cut into chunks; each passes through a step
// inside the host, a step across hosts, and another inside the host. Several chunks cross at once,
// each in a slot with its own scratch memory and channels, while the host works on others.
#pragma once

#include <array>
#include <memory>

#include "comm/backend/ucx/worker.h"
#include "comm/core/numbers.h"
#include "comm/core/task.h"

namespace fusecomm::hierarchical {

inline constexpr size_t kChunkSlots = 8;
inline constexpr size_t kSlotScratchBytes = kMiB;

struct ChunkSlot {
  std::byte* scratch;
  ucx::Channel first_channel;
  ucx::Channel second_channel;
  ucx::Outstanding first;
  ucx::Outstanding second;
};

class ChunkPipeline {
 public:
  // `steps` has Before, Across and After, each `Task(size_t chunk, ChunkSlot&)`.
  template <typename Steps>
  Task Run(Steps steps, size_t chunks) {
    if (scratch_ == nullptr) AllocateScratch();
    prepared_ = 0;
    crossed_ = {};
    std::array<Task, kChunkSlots + 1> tasks;
    tasks[0] = Inside(steps, chunks);
    for (size_t slot = 0; slot < std::min(kChunkSlots, chunks); ++slot) {
      tasks[slot + 1] = Across(steps, chunks, slot);
    }
    co_await Concurrently(tasks);
  }

 private:
  void AllocateScratch() {
    scratch_ = std::make_unique_for_overwrite<Scratch>();
    for (size_t i = 0; i < kChunkSlots; ++i) {
      slots_[i] = {scratch_->data() + i * kSlotScratchBytes, ucx::kFirstBulkChannel + 2 * i,
                   ucx::kFirstBulkChannel + 2 * i + 1};
    }
  }

  // All local ranks take these steps in the same order.
  template <typename Steps>
  Task Inside(Steps& steps, size_t chunks) {
    for (size_t chunk = 0; chunk < chunks + kChunkSlots; ++chunk) {
      const size_t slot = chunk % kChunkSlots;
      if (chunk >= kChunkSlots) {
        co_await Until([this, slot, chunk] { return crossed_[slot] > chunk - kChunkSlots; });
        co_await steps.After(chunk - kChunkSlots, slots_[slot]);
      }
      if (chunk < chunks) {
        co_await steps.Before(chunk, slots_[slot]);
        prepared_ = chunk + 1;
      }
    }
  }

  template <typename Steps>
  Task Across(Steps& steps, size_t chunks, size_t slot) {
    for (size_t chunk = slot; chunk < chunks; chunk += kChunkSlots) {
      co_await Until([this, chunk] { return prepared_ > chunk; });
      co_await steps.Across(chunk, slots_[slot]);
      crossed_[slot] = chunk + 1;
    }
  }

  using Scratch = std::array<std::byte, kChunkSlots * kSlotScratchBytes>;
  std::unique_ptr<Scratch> scratch_;
  std::array<ChunkSlot, kChunkSlots> slots_{};
  size_t prepared_ = 0;
  std::array<size_t, kChunkSlots> crossed_{};
};

}  // namespace fusecomm::hierarchical
