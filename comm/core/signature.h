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
  // One word, written at once: a wide load of narrow stores would wait for all earlier stores.
  int64_t root : 32;
  Collective collective : 8;
  uint64_t dtype : 8;
  uint64_t op : 8;
  uint64_t sequence : 8;  // The low bits: ranks that agreed so far cannot be further apart.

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

uint64_t DetailsHashOf(const Call& own);

inline CallKey KeyOf(const Call& own, uint64_t sequence) {
  const Call& call = own.stands_for != nullptr ? *own.stands_for : own;
  const bool has_details =
      &call != &own || call.scale != 1 || !call.label.empty() || !call.counts.empty();
  return {.count = call.count,
          .details_hash = has_details ? DetailsHashOf(own) : 0,
          .root = call.root,
          .collective = call.collective,
          .dtype = static_cast<uint8_t>(call.dtype),
          .op = static_cast<uint8_t>(call.op),
          .sequence = static_cast<uint8_t>(sequence)};
}

CallDetails DetailsOf(const Call& own);

// Names the first field in which `signatures` differ, and each value with the `ranks` that have it.
absl::Status DescribeMismatch(uint64_t sequence, std::span<const int> ranks,
                              std::span<const Signature> signatures);

// For a call whose counts only pairs of ranks can compare.
absl::Status DescribePairMismatch(const Call& call, uint64_t sequence, int sender, size_t sent,
                                  int receiver, size_t expected);

}  // namespace fusecomm
