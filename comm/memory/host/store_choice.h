// Finds the fastest Stores for one kind of pass, by timing each of them as the pass is used. The
// answer depends on the processor, on what fits its caches, and on whether the cores share one. It
// is asked again now and then, since a virtual machine's cores move.
#pragma once

#include <array>
#include <cstddef>

#include "comm/core/numbers.h"
#include "comm/memory/host/stores.h"
#include "comm/os/clock.h"

namespace fusecomm::kernels {

class StoreChoice {
 public:
  // Streaming slows the next reader, which the writer cannot time. So it must take at most
  // `streaming_margin` of the time of the others, and with 0 it is never tried.
  explicit StoreChoice(float streaming_margin) : streaming_margin_(streaming_margin) {}

  // Calls `write(stores)`, which writes a piece of `bytes` of a buffer of `whole_bytes`.
  template <typename Write, typename Clock = Time (*)()>
  void Run(size_t bytes, size_t whole_bytes, Write write, Clock now = Now) {
    if (bytes < kShortestTimed) return write(Stores::kPlain);
    Record& record = RecordOf(whole_bytes);
    if (record.phase != Phase::kTiming) {
      write(record.stores);
      return Note(record, bytes, whole_bytes, {});
    }
    const Time start = now();
    write(record.stores);
    Note(record, bytes, whole_bytes, now() - start);
  }

 private:
  static constexpr size_t kShortestTimed = 4 * kKiB;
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

  Record& RecordOf(size_t whole_bytes);
  void Note(Record& record, size_t bytes, size_t whole_bytes, Duration taken) const;
  void EndTrial(Record& record) const;

  float streaming_margin_;
  std::array<Record, 14> records_;  // One for each power of two, from 16 KiB.
};

}  // namespace fusecomm::kernels
