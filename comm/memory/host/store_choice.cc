#include "comm/memory/host/store_choice.h"

#include <algorithm>
#include <bit>

#include "comm/os/machine.h"

namespace fusecomm::kernels {
namespace {

// Nothing is left in the cache of a buffer that is larger than that.
size_t SettlingBytes(size_t whole_bytes) {
  static const size_t kLargestCached = LastLevelCacheBytes() / 2;
  return whole_bytes <= kLargestCached ? whole_bytes : 256 * kKiB;
}

}  // namespace

Duration StoreChoice::TimeToFetch(const volatile std::byte* data, size_t bytes) {
  const Time start = Now();
  for (size_t at = 0; at < bytes; at += kCacheLineBytes) {
    [[maybe_unused]] const std::byte value = data[at];
  }
  return Now() - start;
}

StoreChoice::Record& StoreChoice::RecordOf(size_t whole_bytes) {
  return records_[std::min<size_t>(std::bit_width(whole_bytes >> 15), records_.size() - 1)];
}

void StoreChoice::Note(Record& record, size_t bytes, size_t whole_bytes, Duration taken) const {
  const auto enter = [&record](Phase phase, Stores stores) {
    record.phase = phase;
    record.stores = stores;
    record.bytes_in_phase = record.samples = 0;
  };
  record.bytes_in_phase += bytes;
  if (record.phase == Phase::kUsing) {
    // Trials take a few percent of the bytes at first, and less while their result stays the same.
    const size_t trial_bytes = SettlingBytes(whole_bytes) + kSamples * bytes;
    if (record.bytes_in_phase >= (32 * trial_bytes << record.wins))
      enter(Phase::kSettling, Stores::kPlain);
  } else if (record.phase == Phase::kSettling) {
    if (record.bytes_in_phase >= SettlingBytes(whole_bytes)) enter(Phase::kTiming, record.stores);
  } else {
    record.sample_costs[record.samples++] =
        static_cast<float>(taken.count()) / static_cast<float>(bytes);
    if (record.samples < kSamples) return;
    // The median, so that an interruption spoils nothing.
    std::ranges::sort(record.sample_costs);
    const auto way = static_cast<size_t>(record.stores);
    record.costs[way] = record.sample_costs[kSamples / 2];
    if (way + 1 < kAllStores.size() - (streaming_margin_ > 0 ? 0 : 1))
      return enter(Phase::kSettling, kAllStores[way + 1]);
    EndTrial(record);
    enter(Phase::kUsing, record.winner);
  }
}

void StoreChoice::EndTrial(Record& record) const {
  constexpr uint8_t kMostWins = 3;
  const auto [plain, prefetched, streamed] = record.costs;
  Stores winner = prefetched < plain ? Stores::kPrefetched : Stores::kPlain;
  if (streamed < streaming_margin_ * std::min(plain, prefetched)) winner = Stores::kStreamed;
  record.wins = winner == record.winner ? std::min<uint8_t>(record.wins + 1, kMostWins) : 0;
  record.winner = winner;
}

}  // namespace fusecomm::kernels
