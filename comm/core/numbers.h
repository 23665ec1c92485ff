// Small arithmetic on sizes, and hashes that every rank computes alike.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace fusecomm {

inline constexpr size_t kKiB = size_t{1} << 10;
inline constexpr size_t kMiB = size_t{1} << 20;
inline constexpr size_t kCacheLineBytes = 64;

// More than any buffer, and small enough that sums of sizes cannot overflow.
inline constexpr size_t kMaxBufferBytes = size_t{1} << 48;

constexpr size_t CeilDiv(size_t value, size_t divisor) { return (value + divisor - 1) / divisor; }
constexpr size_t RoundUp(size_t value, size_t step) { return CeilDiv(value, step) * step; }
constexpr size_t RoundDown(size_t value, size_t step) { return value / step * step; }

// absl::Hash is seeded differently in each process, so ranks could not compare its results.
constexpr uint64_t MixHash(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15 + 1;
  hash = (hash ^ (hash >> 32)) * 0xd6e8feb86659fd93;
  return hash ^ (hash >> 29);
}

constexpr uint64_t MixHash(uint64_t hash, std::string_view text) {
  for (const char letter : text) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001b3;
  return MixHash(hash, text.size());
}

}  // namespace fusecomm
