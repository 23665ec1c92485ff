// What SHARP needs of NCCL, the machine and the group.
#pragma once

#include <optional>
#include <string>

#include "sharp/policy.h"

namespace fusecomm::sharp {

// Older releases ignore the request without a word.
inline constexpr int kFirstVersionWithOption = 22700;

// NCCL's word of it is the same each time, and only the last is kept.
enum class Refusal : uint8_t { kNone, kNowOrEarlier, kNow };

struct GroupInfo {
  int nccl_version = 0;
  int ranks = 0;
  int nodes = 0;
  int most_on_a_node = 0;
  bool has_started = false;
  Refusal refusal = Refusal::kNone;
};

// What on this machine would keep SHARP from a group like this, if anything is known to.
std::optional<std::string> FindObstacle(const GroupInfo& group, Use use);

}  // namespace fusecomm::sharp
