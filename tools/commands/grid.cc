#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "comm/bootstrap/bootstrap.h"
#include "comm/groups/grid.h"
#include "tools/commands/command.h"

namespace fusecomm::tools {
namespace {

class GridCommand final : public Command {
 public:
  void Declare(CLI::App& app) override {
    AddInteger(app, "--tp", shape_.tp, 1, kMaxWorldSize, "Tensor-parallel degree (default: 1)");
    AddInteger(app, "--dp", shape_.dp, 1, kMaxWorldSize,
               "Ranks that see different data (default: 1, or what --world-size leaves)");
    AddInteger(app, "--pp", shape_.pp, 1, kMaxWorldSize, "Pipeline stages (default: 1)");
    AddInteger(app, "--sharding", shape_.sharding, 1, kMaxWorldSize,
               "Ranks that hold one replica; divides dp (default: 1)");
    AddInteger(app, "--world-size", world_size_, 1, kMaxWorldSize,
               "The ranks that the degrees must fit");
    app.add_option("--order", shape_.order, "The axis of adjacent ranks first (default: tp-dp-pp)")
        ->type_name("ORDER");
    DeclareJson(app, json_);
  }

  Outcome Run() override {
    if (shape_.dp == 0 && world_size_ == 0) shape_.dp = 1;
    FUSECOMM_ASSIGN_OR_RETURN(const Grid grid, Grid::Create(shape_, world_size_));
    Json report = {{"world_size", grid.world_size()}};
    if (!json_) absl::PrintF("%d ranks: %s\n", grid.world_size(), grid.Describe());
    for (size_t axis = 0; axis < kAxisNames.size(); ++axis) {
      const std::vector<std::vector<int>> groups = grid.Groups(static_cast<Axis>(axis));
      report[kAxisNames[axis]] = groups;
      const bool repeats_dp = static_cast<Axis>(axis) == Axis::kReplica && shape_.sharding == 1;
      if (json_ || groups[0].size() == 1 || repeats_dp) continue;
      absl::PrintF("\n%s groups\n", kAxisNames[axis]);
      for (const std::vector<int>& group : groups)
        absl::PrintF("  %s\n", absl::StrJoin(group, " "));
    }
    if (json_) PrintJson(report);
    return 0;
  }

 private:
  GridShape shape_{.dp = 0};
  int world_size_ = 0;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeGridCommand() { return std::make_unique<GridCommand>(); }

}  // namespace fusecomm::tools
