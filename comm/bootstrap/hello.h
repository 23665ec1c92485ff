// The first two frames on a connection to the rendezvous. Rank 0 sends a challenge; the newcomer
// says who it is, and signs that and the challenge with the job's secret, which never travels.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "comm/bootstrap/bootstrap.h"
#include "comm/core/numbers.h"

namespace fusecomm {

inline constexpr size_t kMaxHelloBytes = kKiB;
// Connections that have not said who they are, beyond one for each rank that is expected.
inline constexpr size_t kMaxStrangers = 64;

std::string NewChallenge();

// The signature and the first three fields are the same in every protocol version.
struct Hello {
  uint64_t version = kProtocolVersion;
  uint64_t rank = 0;
  uint64_t size = 0;
  uint64_t job_hash = 0;
  uint64_t milliseconds_left = 0;
  uint64_t allocation_hash = 0;  // 0 if there is none.
  bool knows_secret = false;     // Found by Decode.

  std::string Encode(std::string_view secret, std::string_view challenge) const;
  // Nothing if it is not our protocol.
  static std::optional<Hello> Decode(std::string_view frame, std::string_view secret,
                                     std::string_view challenge);
};

}  // namespace fusecomm
