#include "comm/groups/groups.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"
#include "comm/backend/control_collectives.h"
#include "comm/core/wire.h"

namespace fusecomm {
namespace {

// Gathers through the lowest member, with the parent's send and recv.
class MemberBootstrap final : public Bootstrap {
 public:
  MemberBootstrap(Communicator& parent, std::span<const int> members, int rank)
      : Bootstrap(rank, static_cast<int>(members.size()), parent.backends().admission()),
        parent_(parent),
        members_(members),
        hub_(std::ranges::min(members)) {
    // Whatever the order, so that members who disagree on it still meet and find out.
    for (const int member : members) {
      tag_ += MixHash(0, member);
      order_hash_ = MixHash(order_hash_, member);
    }
    tag_ |= kFirstReservedTag;
  }

 private:
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own,
                                                     Deadline& /*deadline*/) override {
    const std::string entry = WireWriter().Number(order_hash_).Text(own).bytes();
    std::string table;
    if (parent_.rank() == hub_) {
      FUSECOMM_ASSIGN_OR_RETURN(table, CollectAndSpread(entry));
    } else {
      FUSECOMM_RETURN_IF_ERROR(SendText(entry, hub_));
      FUSECOMM_ASSIGN_OR_RETURN(table, RecvText(hub_));
    }
    WireReader reader(table);
    std::vector<std::string> all;
    for (const int member : members_) {
      if (reader.Number() != order_hash_) {
        return Mismatch("the members disagree on their order: rank ", parent_.rank(), " has [",
                        absl::StrJoin(members_, ", "), "], and rank ", member, " does not");
      }
      all.emplace_back(reader.Text());
    }
    return all;
  }

  absl::StatusOr<std::string> CollectAndSpread(const std::string& own) {
    std::string table;
    for (const int member : members_) {
      FUSECOMM_ASSIGN_OR_RETURN(const std::string entry, member == hub_ ? own : RecvText(member));
      table += entry;
    }
    for (const int member : members_) {
      if (member != hub_) FUSECOMM_RETURN_IF_ERROR(SendText(table, member));
    }
    return table;
  }

  absl::Status SendText(std::string_view text, int peer) {
    const size_t length = text.size();
    return parent_.Run(std::array{Message::Send(&length, sizeof(length), peer, tag_),
                                  Message::Send(text.data(), length, peer, tag_)});
  }

  absl::StatusOr<std::string> RecvText(int peer) {
    size_t length = 0;
    FUSECOMM_RETURN_IF_ERROR(
        parent_.Run(std::array{Message::Recv(&length, sizeof(length), peer, tag_)}));
    std::string text(length, '\0');
    FUSECOMM_RETURN_IF_ERROR(
        parent_.Run(std::array{Message::Recv(text.data(), length, peer, tag_)}));
    return text;
  }

  Communicator& parent_;
  std::span<const int> members_;
  int hub_;
  uint64_t tag_ = 0;
  uint64_t order_hash_ = 0;
};

}  // namespace

Settings GroupSettings(const Communicator& parent) {
  Settings settings = parent.settings();
  settings.is_group = true;
  settings.sharp = sharp::Mode::kOff;
  settings.sharp_use = sharp::Use::kAllReduce;
  if (const Memory* gpu = parent.AllocatorFor(MemoryKind::kDevice).memory())
    settings.gpu = gpu->ordinal();
  return settings;
}

absl::StatusOr<std::shared_ptr<Communicator>> CreateGroup(Communicator& parent,
                                                          std::span<const int> members,
                                                          const Settings& settings) {
  std::vector<bool> listed(parent.size());
  for (const int member : members) {
    if (member < 0 || member >= parent.size()) {
      return Invalid("member ", member, " is not a rank from 0 to ", parent.size() - 1);
    }
    if (listed[member]) return Invalid("rank ", member, " is listed twice");
    listed[member] = true;
  }
  if (!listed[parent.rank()]) {
    return Invalid("rank ", parent.rank(), " is not in the list; only members create a group");
  }
  const auto position = std::ranges::find(members, parent.rank()) - members.begin();
  MemberBootstrap bootstrap(parent, members, static_cast<int>(position));
  FUSECOMM_ASSIGN_OR_RETURN(std::shared_ptr<Communicator> group,
                            Communicator::Create(parent.runtime(), bootstrap, settings));
  parent.descendants.Add(group, group->descendants);
  return group;
}

absl::StatusOr<std::shared_ptr<Communicator>> Split(Communicator& parent, int colour, int key,
                                                    const Settings& settings) {
  struct Wish {
    int32_t colour;
    int32_t key;
  };
  const Wish own{colour, key};
  std::vector<Wish> wishes(parent.size());
  FUSECOMM_RETURN_IF_ERROR(parent.Run(Call{.collective = Collective::kAllGather,
                                           .in = &own,
                                           .out = wishes.data(),
                                           .count = sizeof(own),
                                           .label = "fusecomm: split"}));
  if (colour < 0) return nullptr;
  std::vector<int> members;
  for (int rank = 0; rank < parent.size(); ++rank) {
    if (wishes[rank].colour == colour) members.push_back(rank);
  }
  std::ranges::stable_sort(members, {}, [&](int rank) { return wishes[rank].key; });
  return CreateGroup(parent, members, settings);
}

absl::StatusOr<std::shared_ptr<Communicator>> CreateGridGroup(Communicator& world, const Grid& grid,
                                                              Axis axis, sharp::Mode sharp) {
  Settings settings = GroupSettings(world);
  // Without sharding, the replica group only repeats the data group.
  const bool sharded = grid.Degree(Axis::kSharding) > 1;
  const bool data_parallel =
      axis == Axis::kData || (sharded && (axis == Axis::kSharding || axis == Axis::kReplica));
  settings.sharp = sharp::ModeOfGroup(sharp, data_parallel, grid.Degree(axis));
  if (axis == Axis::kSharding) settings.sharp_use = sharp::Use::kShards;
  absl::StatusOr<std::shared_ptr<Communicator>> group =
      CreateGroup(world, grid.GroupOf(axis, world.rank()), settings);
  // One group's failure is all groups', or the others would wait for its ranks along the next axis.
  FUSECOMM_RETURN_IF_ERROR(ShareStatus(world, group.status()));
  return group;
}

absl::StatusOr<GridGroups> CreateGridGroups(Communicator& world, const Grid& grid,
                                            sharp::Mode sharp) {
  // Ranks with different grids would otherwise wait for groups that nobody else creates.
  const std::string label =
      absl::StrCat("fusecomm: ", grid.Describe(),
                   sharp == sharp::Mode::kOff ? "" : absl::StrCat(", SHARP ", Name(sharp)));
  FUSECOMM_RETURN_IF_ERROR(world.Run(Call{.label = label}));
  // The data-parallel groups come first, since early groups hold the switch's resources.
  GridGroups groups;
  for (const Axis axis :
       {Axis::kData, Axis::kSharding, Axis::kReplica, Axis::kTensor, Axis::kPipeline}) {
    FUSECOMM_ASSIGN_OR_RETURN(groups[static_cast<size_t>(axis)],
                              CreateGridGroup(world, grid, axis, sharp));
  }
  return groups;
}

}  // namespace fusecomm
