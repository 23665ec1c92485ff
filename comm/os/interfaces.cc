#include "comm/os/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <array>
#include <bit>

#include "absl/strings/strip.h"

namespace fusecomm {
namespace {

std::string NumericHost(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
    return "";
  getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
              text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

// Four or sixteen, or none.
std::vector<uint8_t> BytesOf(const std::string& host) {
  std::vector<uint8_t> bytes(sizeof(in6_addr));
  if (inet_pton(AF_INET6, host.c_str(), bytes.data()) == 1) return bytes;
  bytes.resize(inet_pton(AF_INET, host.c_str(), bytes.data()) == 1 ? sizeof(in_addr) : 0);
  return bytes;
}

}  // namespace

bool InterfaceAddress::Covers(const std::string& other) const {
  const std::vector<uint8_t> own = BytesOf(address);
  const std::vector<uint8_t> theirs = BytesOf(other);
  if (own.size() != theirs.size()) return false;
  const auto [first, second] = std::ranges::mismatch(own, theirs);
  return first == own.end() ||
         8 * (first - own.begin()) + std::countl_zero<uint8_t>(*first ^ *second) >= prefix_bits;
}

std::vector<InterfaceAddress> InterfaceAddresses() {
  std::vector<InterfaceAddress> all;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return all;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    InterfaceAddress found{.interface = each->ifa_name,
                           .address = NumericHost(each->ifa_addr),
                           .is_loopback = (each->ifa_flags & IFF_LOOPBACK) != 0};
    if ((each->ifa_flags & IFF_UP) == 0 || BytesOf(found.address).empty()) continue;
    for (const uint8_t byte : BytesOf(NumericHost(each->ifa_netmask)))
      found.prefix_bits += std::popcount(byte);
    all.push_back(std::move(found));
  }
  freeifaddrs(first);
  std::ranges::stable_sort(
      all, {}, [](const InterfaceAddress& each) { return BytesOf(each.address).size(); });
  return all;
}

std::string PublicHostOf(const SocketAddress& address) {
  const std::string numeric = NumericHost(reinterpret_cast<const sockaddr*>(&address.storage));
  const std::string host(absl::StripPrefix(numeric, "::ffff:"));  // IPv4 on a dual-stack socket.
  return host.starts_with("127.") || host == "::1" || BytesOf(host).empty() ? "" : host;
}

std::string SourceAddressTowards(const std::string& host) {
  constexpr int kAnyPort = 9;
  for (const SocketAddress& target :
       ResolveAddress(host, kAnyPort).value_or(std::vector<SocketAddress>())) {
    const Descriptor probe(socket(target.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (connect(probe.get(), reinterpret_cast<const sockaddr*>(&target.storage), target.length) !=
        0)
      continue;
    if (std::string source = PublicHostOf(OwnAddressOf(probe)); !source.empty()) return source;
  }
  return "";
}

}  // namespace fusecomm
