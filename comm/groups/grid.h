// The parallel grid: which ranks form tensor-, data-, pipeline- and sharding-parallel groups.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "comm/os/status.h"

namespace fusecomm {

// The numbers are those of the C ABI.
enum class Axis : int32_t {
  kTensor,
  kData,  // All ranks that see different data.
  kPipeline,
  kSharding,  // Neighbours along the data axis, which hold one replica between them.
  kReplica,   // The ranks along the data axis that hold the same shard.
};
inline constexpr auto kAxisNames =
    std::to_array<std::string_view>({"tp", "dp", "pp", "sharding", "replica"});

struct GridShape {
  int tp = 1;
  int dp = 1;  // 0: whatever the world size leaves.
  int pp = 1;
  int sharding = 1;
  std::string order = "tp-dp-pp";  // The axis whose neighbours are adjacent ranks comes first.
};

class Grid {
 public:
  // `world_size` 0 means the product of the degrees.
  static absl::StatusOr<Grid> Create(const GridShape& shape, int world_size);

  int world_size() const { return world_size_; }
  int Degree(Axis axis) const { return lines_[static_cast<size_t>(axis)].degree; }
  // "tp 2, dp 4, pp 1, sharding 2, order tp-dp-pp"
  std::string Describe() const;
  std::vector<int> GroupOf(Axis axis, int rank) const;
  // In the order of their first ranks.
  std::vector<std::vector<int>> Groups(Axis axis) const;

 private:
  struct Line {
    int degree = 1;
    int stride = 0;
  };

  int PositionOf(Axis axis, int rank) const;

  int world_size_ = 0;
  std::string order_;
  std::array<Line, kAxisNames.size()> lines_;
};

}  // namespace fusecomm
