// 128 bits that tell different data apart, at about the speed of memory.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "comm/os/status.h"

namespace fusecomm {

using Fingerprint = std::array<uint64_t, 2>;

// It is GMAC under a public key: good against chance, but not against an adversary.
absl::StatusOr<Fingerprint> FingerprintOf(std::span<const std::byte> data);

}  // namespace fusecomm
