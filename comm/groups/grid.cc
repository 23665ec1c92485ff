#include "comm/groups/grid.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "comm/bootstrap/bootstrap.h"

namespace fusecomm {
namespace {

absl::StatusOr<int> DataDegree(const GridShape& shape, int world_size) {
  const int64_t model = int64_t{shape.tp} * shape.pp;
  if (shape.dp == 0) {
    if (world_size == 0) return Invalid("give dp or the world size");
    if (world_size % model == 0) return static_cast<int>(world_size / model);
    return Invalid("tp ", shape.tp, " x pp ", shape.pp, " = ", model,
                   " ranks do not divide the world size ", world_size);
  }
  const int64_t product = model * shape.dp;
  if (product <= kMaxWorldSize && (world_size == 0 || product == world_size)) return shape.dp;
  return Invalid("tp ", shape.tp, " x dp ", shape.dp, " x pp ", shape.pp, " = ", product,
                 " ranks, but ",
                 world_size == 0 ? absl::StrCat("the limit is ", kMaxWorldSize)
                                 : absl::StrCat("the world size is ", world_size));
}

}  // namespace

absl::StatusOr<Grid> Grid::Create(const GridShape& shape, int world_size) {
  const std::array degrees = {shape.tp, shape.dp, shape.pp, shape.sharding};
  for (size_t axis = 0; axis < degrees.size(); ++axis) {
    const int least = static_cast<Axis>(axis) == Axis::kData ? 0 : 1;
    if (degrees[axis] < least || degrees[axis] > kMaxWorldSize) {
      return Invalid(kAxisNames[axis], " is ", degrees[axis], "; it must be from 1 to ",
                     kMaxWorldSize);
    }
  }
  FUSECOMM_ASSIGN_OR_RETURN(const int dp, DataDegree(shape, world_size));
  if (dp % shape.sharding != 0) {
    return Invalid("sharding ", shape.sharding, " does not divide dp ", dp,
                   " (dp counts all ranks that see different data: replicas x sharding)");
  }

  Grid grid;
  grid.lines_ = {{{shape.tp}, {dp}, {shape.pp}}};
  grid.world_size_ = 1;
  const std::string order = absl::AsciiStrToLower(shape.order);
  std::vector<std::string_view> words =
      absl::StrSplit(order, absl::ByAnyChar("-, "), absl::SkipEmpty());
  // Megatron-LM's orders also name context and expert parallelism, whose degrees are 1 here.
  std::erase_if(words, [](std::string_view word) { return word == "cp" || word == "ep"; });
  if (!std::ranges::is_permutation(words, std::span(kAxisNames).first(3))) {
    return Invalid("the order '", shape.order,
                   "' must name tp, dp and pp once each, as tp-dp-pp does");
  }
  grid.order_ = absl::StrJoin(words, "-");
  for (const std::string_view word : words) {
    Line& line = grid.lines_[std::ranges::find(kAxisNames, word) - kAxisNames.begin()];
    line.stride = grid.world_size_;
    grid.world_size_ *= line.degree;
  }
  const int data_stride = grid.lines_[static_cast<size_t>(Axis::kData)].stride;
  grid.lines_[static_cast<size_t>(Axis::kSharding)] = {shape.sharding, data_stride};
  grid.lines_[static_cast<size_t>(Axis::kReplica)] = {dp / shape.sharding,
                                                      data_stride * shape.sharding};
  return grid;
}

std::string Grid::Describe() const {
  return absl::StrCat("tp ", Degree(Axis::kTensor), ", dp ", Degree(Axis::kData), ", pp ",
                      Degree(Axis::kPipeline), ", sharding ", Degree(Axis::kSharding), ", order ",
                      order_);
}

int Grid::PositionOf(Axis axis, int rank) const {
  const Line& line = lines_[static_cast<size_t>(axis)];
  return rank / line.stride % line.degree;
}

std::vector<int> Grid::GroupOf(Axis axis, int rank) const {
  const Line& line = lines_[static_cast<size_t>(axis)];
  const int first = rank - PositionOf(axis, rank) * line.stride;
  std::vector<int> group(line.degree);
  for (int i = 0; i < line.degree; ++i) group[i] = first + i * line.stride;
  return group;
}

std::vector<std::vector<int>> Grid::Groups(Axis axis) const {
  std::vector<std::vector<int>> groups;
  for (int rank = 0; rank < world_size_; ++rank) {
    if (PositionOf(axis, rank) == 0) groups.push_back(GroupOf(axis, rank));
  }
  return groups;
}

}  // namespace fusecomm
