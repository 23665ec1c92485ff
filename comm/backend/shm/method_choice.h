// Chooses between two ways of moving the same bytes by timing them as they are used. Which one is
// faster depends on whether the cores share a cache, and a virtual machine's cores move.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "comm/os/clock.h"

namespace fusecomm::shm {

class MethodChoice {
 public:
  // The alternative must take at most `margin` of the usual way's time.
  MethodChoice(float margin, uint32_t uses_between_trials)
      : margin_(margin), uses_between_trials_(uses_between_trials) {}

  // For a piece of `whole_bytes`. Now and then it picks the slower way, to time that again.
  bool PicksAlternative(size_t whole_bytes) {
    // The usual way goes through chunks, each of which is slow at its first use.
    constexpr uint32_t kFirstUses = 12;
    constexpr uint32_t kUsesInATrial = 2;
    Record& record = RecordOf(whole_bytes);
    const uint32_t use = record.uses++;
    if (use < kFirstUses) return false;
    const bool is_faster = record.costs[1] != 0 && record.costs[1] < margin_ * record.costs[0];
    return is_faster != ((use - kFirstUses) % uses_between_trials_ < kUsesInATrial);
  }

  void Note(size_t whole_bytes, bool alternative, size_t bytes, Duration taken) {
    // One interruption must not spoil a way's record.
    constexpr float kSteepestRise = 1.2F;
    float& cost = RecordOf(whole_bytes).costs[alternative ? 1 : 0];
    const float now = static_cast<float>(taken.count()) / static_cast<float>(bytes);
    cost = cost == 0 ? now : std::min(now, cost * kSteepestRise);
  }

 private:
  struct Record {
    std::array<float, 2> costs{};  // For each byte.
    uint32_t uses = 0;
  };
  // Sizes fit different caches, so each power of four has its own.
  Record& RecordOf(size_t bytes) {
    return records_[std::min<size_t>(std::bit_width(bytes >> 16) / 2, records_.size() - 1)];
  }

  float margin_;
  uint32_t uses_between_trials_;
  std::array<Record, 7> records_;
};

}  // namespace fusecomm::shm
