// What ranks compare before a collective may touch a peer's data or succeed.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "comm/core/call.h"

namespace fusecomm {

// Small enough to share a cache line with a flag and a little data.
struct CallKey {
  uint64_t count;
  uint64_t details_hash;  // Of scale, label and uneven parts; 0 without any of them.
  int32_t root;
  Collective collective;
  uint8_t dtype;
  uint8_t op;
  uint8_t sequence;  // The low bits: ranks that agreed so far cannot be further apart.

  bool operator==(const CallKey&) const = default;
};

// Read only to explain a differing `details_hash`.
struct CallDetails {
  double scale = 1;
  uint64_t label_hash = 0;
  uint32_t part_count = 0;
  uint32_t is_on_device = 0;
  std::array<uint64_t, 8> first_parts{};
  std::array<char, 80> label{};  // Cut short if need be, and always terminated.
};

struct Signature {
  CallKey key;
  CallDetails details;
};

CallKey KeyOf(const Call& call, uint64_t sequence);
CallDetails DetailsOf(const Call& own);

// Names the first field in which `signatures` differ, and each value with the `ranks` that have it.
absl::Status DescribeMismatch(uint64_t sequence, std::span<const int> ranks,
                              std::span<const Signature> signatures);

// For a call whose counts only pairs of ranks can compare.
absl::Status DescribePairMismatch(const Call& call, uint64_t sequence, int sender, size_t sent,
                                  int receiver, size_t expected);

}  // namespace fusecomm
