#include "comm/groups/grid.h"

#include "capi/boundary.h"
#include "comm/groups/groups.h"

using namespace fusecomm;
using namespace fusecomm::capi;

struct fusecomm_grid {
  std::array<fusecomm_comm, kAxisNames.size()> groups;
};

namespace {

bool IsAxis(fusecomm_axis axis) { return static_cast<size_t>(axis) < kAxisNames.size(); }

absl::StatusOr<Grid> GridOf(const fusecomm_grid_options* given, int world_size) {
  FUSECOMM_ASSIGN_OR_RETURN(const fusecomm_grid_options options, ReadSized(given));
  const auto or_one = [](int degree) { return degree == 0 ? 1 : degree; };
  GridShape shape{or_one(options.tp), options.dp, or_one(options.pp), or_one(options.sharding)};
  if (options.order != nullptr) shape.order = options.order;
  return Grid::Create(shape, world_size);
}

}  // namespace

fusecomm_status fusecomm_grid_ranks(const fusecomm_grid_options* options, int world_size, int rank,
                                    fusecomm_axis axis, int* ranks, size_t capacity,
                                    size_t* count) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(count);
    if (capacity > 0) FUSECOMM_REQUIRE(ranks);
    if (!IsAxis(axis)) return Invalid("axis ", axis, " is not one of the FUSECOMM_AXIS_* values");
    if (rank < 0 || rank >= world_size)
      return Invalid("rank ", rank, " is not in a world of ", world_size);
    FUSECOMM_ASSIGN_OR_RETURN(const Grid grid, GridOf(options, world_size));
    const std::vector<int> group = grid.GroupOf(Axis{axis}, rank);
    *count = group.size();
    if (capacity >= group.size()) std::ranges::copy(group, ranks);
    return absl::OkStatus();
  });
}

fusecomm_status fusecomm_grid_create(fusecomm_comm* world, const fusecomm_grid_options* options,
                                     fusecomm_grid** grid) {
  return Guarded([&] {
    FUSECOMM_REQUIRE(grid);
    *grid = nullptr;
    FUSECOMM_REQUIRE(world);
    FUSECOMM_RETURN_IF_ERROR(world->comm->CheckProcess());
    FUSECOMM_ASSIGN_OR_RETURN(const Grid shape, GridOf(options, world->comm->size()));
    const fusecomm_sharp choice = ReadSized(options)->sharp;
    FUSECOMM_ASSIGN_OR_RETURN(
        const sharp::Mode mode,
        SharpModeOf(choice == FUSECOMM_SHARP_DEFAULT ? FUSECOMM_SHARP_DATA_PARALLEL : choice,
                    world->comm->settings()));
    FUSECOMM_ASSIGN_OR_RETURN(const GridGroups groups, CreateGridGroups(*world->comm, shape, mode));
    *grid = new fusecomm_grid;
    for (size_t axis = 0; axis < groups.size(); ++axis) (*grid)->groups[axis].comm = groups[axis];
    return absl::OkStatus();
  });
}

fusecomm_comm* fusecomm_grid_comm(fusecomm_grid* grid, fusecomm_axis axis) {
  return grid != nullptr && IsAxis(axis) ? &grid->groups[axis] : nullptr;
}

fusecomm_status fusecomm_grid_destroy(fusecomm_grid* grid) {
  return DestroyHandle(grid, grid != nullptr && grid->groups[0].comm->inherited(), [&] {
    absl::Status status;
    for (const fusecomm_comm& group : grid->groups) status.Update(group.comm->Close());
    return status;
  });
}
