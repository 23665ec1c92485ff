// Finds the fastest Stores for one kind of pass, by timing each of them as the pass is used. The
// answer depends on the processor, on what fits its caches, and on whether the cores share one. It
// is asked again now and then, since a virtual machine's cores move.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "comm/core/numbers.h"
#include "comm/memory/host/stores.h"
#include "comm/os/clock.h"

namespace fusecomm::kernels {

class StoreChoice {
 public:
  static constexpr size_t kShortestTimed = 4 * kKiB;  // Shorter pieces get plain stores.

  // Streaming slows the next reader, so it must take at most
  // `streaming_margin` of the time of the others, and with 0 it is never tried.
  explicit StoreChoice(float streaming_margin) : streaming_margin_(streaming_margin) {}

  // Calls `write(stores)`, which writes a piece of `bytes` of a buffer of `whole_bytes`. If another
  // core reads the piece at once, pass it as `handed_on`. The two cores then work side by side, so
  // streaming costs at least what fetching it from main memory does.
  template <typename Write, typename Clock = Time (*)()>
  void Run(size_t bytes, size_t whole_bytes, Write write, const std::byte* handed_on = nullptr,
           Clock now = Now) {
    if (bytes < kShortestTimed) return write(Stores::kPlain);
    Record& record = RecordOf(whole_bytes);
    const bool is_timed = record.phase == Phase::kTiming;
    const Time start = is_timed ? now() : Time();
    write(record.stores);
    Duration taken = is_timed ? now() - start : Duration();
    if (is_timed && record.stores == Stores::kStreamed && handed_on != nullptr)
      taken = std::max(taken, TimeToFetch(handed_on, bytes));
    Note(record, bytes, whole_bytes, taken);
  }

 private:
  static constexpr size_t kSamples = 7;

  // A trial takes each way in turn through the first two. A way first settles, because it finds the
  // buffer where the way before has left it: in the cache, or not.
  enum class Phase : uint8_t { kSettling, kTiming, kUsing };
  struct Record {
    Phase phase = Phase::kSettling;
    Stores stores = Stores::kPlain;
    Stores winner = Stores::kPlain;
    uint8_t wins = 0;  // In a row.
    uint8_t samples = 0;
    size_t bytes_in_phase = 0;
    std::array<float, kSamples> sample_costs{};
    std::array<float, kAllStores.size()> costs{};  // For each byte.
  };

  static Duration TimeToFetch(const volatile std::byte* data, size_t bytes);
  Record& RecordOf(size_t whole_bytes);
  void Note(Record& record, size_t bytes, size_t whole_bytes, Duration taken) const;
  void EndTrial(Record& record) const;

  float streaming_margin_;
  std::array<Record, 14> records_;  // One for each power of two, from 16 KiB.
};

}  // namespace fusecomm::kernels
