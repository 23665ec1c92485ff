// How ranks talk before they have a communicator.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "comm/os/clock.h"
#include "comm/os/status.h"

namespace fusecomm {

inline constexpr int kMaxWorldSize = 1 << 20;

// Raised whenever ranks of different builds could misunderstand each other.
inline constexpr uint64_t kProtocolVersion = 3;

class Bootstrap {
 public:
  Bootstrap(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Bootstrap() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Every rank's `text` if every rank's `status` is OK, and otherwise the failure, with its rank.
  absl::StatusOr<std::vector<std::string>> Share(const absl::Status& status, std::string_view text,
                                                 Time deadline);

 protected:
  // Whether a peer that claims this version and world size belongs with this rank.
  absl::Status CheckPeer(uint64_t peer, uint64_t version, uint64_t size) const;

 private:
  virtual absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own,
                                                             Time deadline) = 0;

  int rank_;
  int size_;
};

}  // namespace fusecomm
