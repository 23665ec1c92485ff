#include "comm/membership/roster.h"

#include <algorithm>
#include <span>

#include "comm/core/wire.h"

namespace fusecomm {
namespace {

std::string_view EncodeRanks(std::span<const int> ranks) {
  return {reinterpret_cast<const char*>(ranks.data()), ranks.size_bytes()};
}

std::vector<int> DecodeRanks(std::string_view bytes) {
  std::vector<int> ranks(bytes.size() / sizeof(int));
  bytes.copy(reinterpret_cast<char*>(ranks.data()), ranks.size() * sizeof(int));
  return ranks;
}

std::string WithHistory(WireWriter& writer, std::span<const Membership> history) {
  for (const Membership& each : history) writer.Number(each.id).Text(EncodeRanks(each.ranks));
  return writer.bytes();
}

std::vector<Membership> ReadHistory(WireReader& reader) {
  std::vector<Membership> history;
  while (!reader.done()) history.push_back({reader.Number(), DecodeRanks(reader.Text())});
  return history;
}

}  // namespace

std::string Presence::Encode() const {
  WireWriter writer;
  writer.Number(agreements).Number(is_growing ? 1 : 0).Number(has_joiner ? 1 : 0);
  writer.Number(joiner_replaces.value_or(-1));
  return WithHistory(writer.Text(EncodeRanks(broken)).Text(EncodeRanks(unreachable)), history);
}

Presence Presence::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  Presence presence{reader.Number(), reader.Number() != 0, reader.Number() != 0};
  if (const auto number = static_cast<int>(reader.Number()); number >= 0)
    presence.joiner_replaces = number;
  presence.broken = DecodeRanks(reader.Text());
  presence.unreachable = DecodeRanks(reader.Text());
  presence.history = ReadHistory(reader);
  return presence;
}

Roster Roster::Of(const std::map<int, Presence>& present, const Numbering& old) {
  Roster roster;
  for (const auto& [rank, presence] : present) {
    for (const Membership& each : presence.history) {
      if (std::ranges::count(roster.history, each.id, &Membership::id) == 0)
        roster.history.push_back(each);
    }
  }
  bool all_grow = true;
  std::vector<int> shunned;
  for (const auto& [rank, presence] : present) {
    const auto lists = [rank](const Membership& each) {
      return std::ranges::count(each.ranks, rank) > 0;
    };
    const auto is_member = [&](int other) {
      return std::ranges::binary_search(roster.members, other);
    };
    if (!std::ranges::all_of(roster.history, lists) || std::ranges::count(shunned, rank) > 0 ||
        std::ranges::any_of(presence.unreachable, is_member))
      continue;
    roster.members.push_back(rank);
    std::ranges::copy_if(presence.unreachable, std::back_inserter(shunned),
                         [&](int other) { return present.contains(other); });
    roster.agreements = std::max(roster.agreements, presence.agreements);
    all_grow &= presence.is_growing;
    if (presence.has_joiner && roster.sponsor < 0) roster.sponsor = rank;
  }
  if (!all_grow) roster.sponsor = -1;
  roster.numbering = old.Keeping(roster.members);
  if (roster.sponsor >= 0)
    roster.joiner = roster.numbering.Admit(present.at(roster.sponsor).joiner_replaces);
  return roster;
}

std::string Roster::Encode() const {
  WireWriter writer;
  writer.Text(EncodeRanks(members)).Number(agreements).Number(sponsor).Number(joiner);
  return WithHistory(writer.Text(numbering.Encode()), history);
}

Roster Roster::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  return {DecodeRanks(reader.Text()),        reader.Number(),
          static_cast<int>(reader.Number()), static_cast<int>(reader.Number()),
          Numbering::Decode(reader.Text()),  ReadHistory(reader)};
}

}  // namespace fusecomm
