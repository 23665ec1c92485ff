// A rank that connects to a Hub.
#pragma once

#include <functional>

#include "comm/bootstrap/hello.h"
#include "comm/bootstrap/launcher.h"

namespace fusecomm {

struct HubAddress {
  std::string text;
  // The addresses to try in turn.
  std::function<absl::StatusOr<std::vector<SocketAddress>>()> resolve;
  // Otherwise it is a thread that was listening before any rank knew of it.
  bool is_rank_zero = true;
};

// Connects on first use.
class Spoke final : public Bootstrap {
 public:
  Spoke(RankInfo rank_info, HubAddress address)
      : Bootstrap(rank_info.rank, rank_info.size),
        own_(std::move(rank_info)),
        address_(std::move(address)) {}
  ~Spoke() override;

 private:
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own,
                                                     Deadline& deadline) override;
  absl::StatusOr<std::vector<std::string>> HearHub(int entries, Deadline& deadline);
  absl::StatusOr<FramedSocket> TryToConnect(size_t attempt, Deadline& deadline);
  absl::Status Join(Deadline& deadline);
  std::string_view HubName() const;

  const RankInfo own_;
  const HubAddress address_;
  FramedSocket hub_;
};

}  // namespace fusecomm
