// A communicator as seen from outside its ranks.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace fusecomm {

struct CallView {
  std::string text;
  uint64_t order = 0;
  bool is_pending = false;
  double seconds = 0;     // For which it has been pending, where that is known.
  uint64_t sequence = 0;  // Of a collective; otherwise 0.
  int peer = -1;          // Of a message, unless any will do.
};

enum class ProcessState : uint8_t { kRunning, kStopped, kGone };

struct RankView {
  int rank = 0;
  int pid = 0;
  ProcessState process{};
  bool has_left = false;
  std::string failure;
  uint64_t collectives = 0;     // That it has started.
  std::vector<CallView> calls;  // The oldest of the pending ones, and the last that have ended.
};

struct CommView {
  uint64_t id = 0;
  bool is_group = false;
  double age_seconds = 0;
  // These three by rank.
  std::vector<uint64_t> runtime_ids;
  std::vector<int> pids;
  std::vector<int> hosts;
  std::vector<RankView> ranks;  // Those that were seen.
};

std::string Encode(const std::vector<CommView>& comms);
// Empty if `bytes` are not whole.
std::vector<CommView> DecodeViews(std::string_view bytes);

}  // namespace fusecomm
