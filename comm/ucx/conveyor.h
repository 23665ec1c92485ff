// Overlaps the levels of a large collective. It is cut into chunks; each passes through a step
// inside the host, a step across hosts, and another inside the host. Several chunks cross at once,
// each on a belt with its own scratch memory and channels, while the host works on others.
#pragma once

#include <array>
#include <memory>

#include "comm/core/numbers.h"
#include "comm/core/task.h"
#include "comm/ucx/worker.h"

namespace fusecomm::ucx {

inline constexpr size_t kBelts = 8;
inline constexpr size_t kBeltScratchBytes = kMiB;

struct Belt {
  std::byte* scratch;
  Channel first_channel;
  Channel second_channel;
  Outstanding first;
  Outstanding second;
};

class Conveyor {
 public:
  // `steps` has Before, Across and After, each `Task(size_t chunk, Belt&)`.
  template <typename Steps>
  Task Run(Steps steps, size_t chunks) {
    if (scratch_ == nullptr) AllocateScratch();
    prepared_ = 0;
    crossed_ = {};
    std::array<Task, kBelts + 1> tasks;
    tasks[0] = Inside(steps, chunks);
    for (size_t belt = 0; belt < std::min(kBelts, chunks); ++belt) {
      tasks[belt + 1] = Across(steps, chunks, belt);
    }
    co_await Concurrently(tasks);
  }

 private:
  void AllocateScratch() {
    scratch_ = std::make_unique_for_overwrite<Scratch>();
    for (size_t i = 0; i < kBelts; ++i) {
      belts_[i] = {scratch_->data() + i * kBeltScratchBytes, kFirstBulkChannel + 2 * i,
                   kFirstBulkChannel + 2 * i + 1};
    }
  }

  // All local ranks take these steps in the same order.
  template <typename Steps>
  Task Inside(Steps& steps, size_t chunks) {
    for (size_t chunk = 0; chunk < chunks + kBelts; ++chunk) {
      const size_t belt = chunk % kBelts;
      if (chunk >= kBelts) {
        co_await Until([this, belt, chunk] { return crossed_[belt] > chunk - kBelts; });
        co_await steps.After(chunk - kBelts, belts_[belt]);
      }
      if (chunk < chunks) {
        co_await steps.Before(chunk, belts_[belt]);
        prepared_ = chunk + 1;
      }
    }
  }

  template <typename Steps>
  Task Across(Steps& steps, size_t chunks, size_t belt) {
    for (size_t chunk = belt; chunk < chunks; chunk += kBelts) {
      co_await Until([this, chunk] { return prepared_ > chunk; });
      co_await steps.Across(chunk, belts_[belt]);
      crossed_[belt] = chunk + 1;
    }
  }

  using Scratch = std::array<std::byte, kBelts * kBeltScratchBytes>;
  std::unique_ptr<Scratch> scratch_;
  std::array<Belt, kBelts> belts_{};
  size_t prepared_ = 0;
  std::array<size_t, kBelts> crossed_{};
};

}  // namespace fusecomm::ucx
