// Overlaps the levels of a large collective. It is cut into chunks; each passes through a step
// inside the host, a step across hosts, and another inside the host. Several chunks cross at once,
// each in a slot with its own scratch memory and channels, while the host works on others.
#pragma once

#include <array>
#include <memory>

#include "comm/core/numbers.h"
#include "comm/core/task.h"
#include "comm/transport/transport.h"

namespace fusecomm::hierarchical {

inline constexpr size_t kChunkSlots = 8;
// The scratch memory that a chunk aims at.
inline constexpr size_t kSlotScratchBytes = kMiB;

// Memory that grows to what its largest user needs.
class Scratch {
 public:
  // If it must grow, it moves, and loses its contents.
  std::byte* Reserve(size_t bytes) {
    if (bytes > capacity_) {
      data_ = std::make_unique_for_overwrite<std::byte[]>(bytes);  // NOLINT(*-avoid-c-arrays)
      capacity_ = bytes;
    }
    return data_.get();
  }

 private:
  std::unique_ptr<std::byte[]> data_;  // NOLINT(*-avoid-c-arrays)
  size_t capacity_ = 0;
};

struct ChunkSlot {
  Scratch scratch;
  Scratch partials;
  Channel first_channel;
  Channel second_channel;
  Outstanding first;
  Outstanding second;
};

class ChunkPipeline {
 public:
  ChunkPipeline() {
    for (size_t i = 0; i < kChunkSlots; ++i) {
      slots_[i].first_channel = kFirstBulkChannel + 2 * i;
      slots_[i].second_channel = slots_[i].first_channel + 1;
    }
  }

  // `steps` has Before, Across and After, each `Task(size_t chunk, ChunkSlot&)`. All ranks must
  // use as many `slots`.
  template <typename Steps>
  Task Run(Steps steps, size_t chunks, size_t slots = kChunkSlots) {
    used_ = slots;
    prepared_ = 0;
    crossed_ = {};
    std::array<Task, kChunkSlots + 1> tasks;
    tasks[0] = Inside(steps, chunks);
    for (size_t slot = 0; slot < std::min(used_, chunks); ++slot) {
      tasks[slot + 1] = Across(steps, chunks, slot);
    }
    co_await Concurrently(tasks);
  }

 private:
  // All local ranks take these steps in the same order.
  template <typename Steps>
  Task Inside(Steps& steps, size_t chunks) {
    for (size_t chunk = 0; chunk < chunks + used_; ++chunk) {
      const size_t slot = chunk % used_;
      if (chunk >= used_) {
        co_await Until([this, slot, chunk] { return crossed_[slot] > chunk - used_; });
        co_await steps.After(chunk - used_, slots_[slot]);
      }
      if (chunk < chunks) {
        co_await steps.Before(chunk, slots_[slot]);
        prepared_ = chunk + 1;
      }
    }
  }

  template <typename Steps>
  Task Across(Steps& steps, size_t chunks, size_t slot) {
    for (size_t chunk = slot; chunk < chunks; chunk += used_) {
      co_await Until([this, chunk] { return prepared_ > chunk; });
      co_await steps.Across(chunk, slots_[slot]);
      crossed_[slot] = chunk + 1;
    }
  }

  size_t used_ = kChunkSlots;
  std::array<ChunkSlot, kChunkSlots> slots_{};
  size_t prepared_ = 0;
  std::array<size_t, kChunkSlots> crossed_{};
};

}  // namespace fusecomm::hierarchical
