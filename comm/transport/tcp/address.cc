#include "comm/transport/tcp/address.h"

#include "absl/strings/str_join.h"
#include "comm/core/numbers.h"
#include "comm/core/wire.h"
#include "comm/os/machine.h"

namespace fusecomm::tcp {
namespace {

constexpr size_t kMostHosts = 16;

}  // namespace

uint64_t OwnNetwork() { return MixHash(0, NetworkIdentity()); }

absl::StatusOr<Address> Address::Own(std::span<const InterfaceAddress> all,
                                     const std::string& proven,
                                     std::span<const std::string> interfaces) {
  Address own{.network = OwnNetwork()};
  std::vector<std::string> choices;
  for (const InterfaceAddress& each : all) {
    choices.push_back(absl::StrCat(each.interface, " (", each.address, ")"));
    if (interfaces.empty() ? !each.is_loopback : std::ranges::count(interfaces, each.interface) > 0)
      own.hosts.push_back(each.address);
  }
  if (own.hosts.empty() && !interfaces.empty()) {
    return Invalid("FUSECOMM_INTERFACE is '", absl::StrJoin(interfaces, ","),
                   "', but the interfaces that are up and have an address are ",
                   absl::StrJoin(choices, ", "));
  }
  if (const auto found = std::ranges::find(own.hosts, proven); found != own.hosts.end()) {
    std::rotate(own.hosts.begin(), found, found + 1);
    own.first_is_proven = true;
  }
  own.hosts.resize(std::min(own.hosts.size(), kMostHosts));
  return own;
}

std::string Address::Encode() const {
  WireWriter writer;
  writer.Number(network).Number(port).Number(first_is_proven ? 1 : 0);
  for (const std::string& host : hosts) writer.Text(host);
  return writer.bytes();
}

Address Address::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  Address address{.network = reader.Number(),
                  .port = static_cast<uint16_t>(reader.Number()),
                  .first_is_proven = reader.Number() != 0};
  while (!reader.done() && address.hosts.size() < kMostHosts)
    address.hosts.emplace_back(reader.Text());
  return address;
}

std::vector<std::string> HostsToTry(const Address& peer, const Address& own,
                                    std::span<const InterfaceAddress> own_interfaces) {
  if (peer.network == own.network || peer.hosts.empty()) return {"127.0.0.1"};
  enum Promise { kProven, kBesideProven, kSameSubnet, kUnknown, kOwnToo };
  const auto promise = [&](const std::string& host) {
    if (peer.first_is_proven && host == peer.hosts[0]) return kProven;
    Promise best = kUnknown;
    for (const InterfaceAddress& interface : own_interfaces) {
      if (interface.address == host) return kOwnToo;  // As a container bridge is on every host.
      const bool is_proven = own.first_is_proven && interface.address == own.hosts[0];
      if (interface.Covers(host)) best = std::min(best, is_proven ? kBesideProven : kSameSubnet);
    }
    return best;
  };
  std::vector<std::string> hosts = peer.hosts;
  std::ranges::stable_sort(hosts, {}, promise);
  return hosts;
}

}  // namespace fusecomm::tcp
