// Communicators for some of another's ranks. They are independent of it once made.
#pragma once

#include <memory>
#include <span>

#include "comm/communicator.h"
#include "comm/groups/grid.h"

namespace fusecomm {

// What a group inherits: the GPU too, but not SHARP.
Settings GroupSettings(const Communicator& parent);

// Only the `members` call this, all with the same list; a member's new rank is its position in it.
absl::StatusOr<std::shared_ptr<Communicator>> CreateGroup(Communicator& parent,
                                                          std::span<const int> members,
                                                          const Settings& settings);

// Collective. Ranks of one colour form a group, ordered by key and then by rank. A negative colour
// gives null.
absl::StatusOr<std::shared_ptr<Communicator>> Split(Communicator& parent, int colour, int key,
                                                    const Settings& settings);

// Collective. This rank's group along each Axis.
using GridGroups = std::array<std::shared_ptr<Communicator>, kAxisNames.size()>;
absl::StatusOr<GridGroups> CreateGridGroups(Communicator& world, const Grid& grid,
                                            sharp::Mode sharp);

// Collective. One of them; `sharp` counts only along the data axis and its two parts.
absl::StatusOr<std::shared_ptr<Communicator>> CreateGridGroup(Communicator& world, const Grid& grid,
                                                              Axis axis, sharp::Mode sharp);

}  // namespace fusecomm
