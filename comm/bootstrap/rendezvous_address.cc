#include "comm/bootstrap/rendezvous_address.h"

#include <arpa/inet.h>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "comm/core/numbers.h"
#include "comm/os/interfaces.h"

namespace fusecomm {
namespace {

bool IsNumeric(const std::string& host) {
  in6_addr parsed{};
  return inet_pton(AF_INET, host.c_str(), &parsed) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &parsed) == 1;
}

}  // namespace

absl::StatusOr<HostPort> ParseHostPort(std::string_view text) {
  const std::string_view address = absl::StripPrefix(absl::StripAsciiWhitespace(text), "tcp://");
  const size_t colon = address.rfind(':');
  HostPort parsed;
  if (colon == std::string_view::npos || colon == 0 ||
      !absl::SimpleAtoi(address.substr(colon + 1), &parsed.port) || parsed.port < 1 ||
      parsed.port > 65535) {
    return Invalid("the rendezvous '", text, "' must be host:port, with a port from 1 to 65535");
  }
  parsed.host = absl::StripSuffix(absl::StripPrefix(address.substr(0, colon), "["), "]");
  if (parsed.host == "localhost") parsed.host = "127.0.0.1";
  if (parsed.host.empty()) return Invalid("the rendezvous '", text, "' names no host");
  return parsed;
}

RendezvousAddress RendezvousAddress::OfLocalSocket(std::string_view job) {
  RendezvousAddress address;
  address.text_ = address.local_name_ =
      absl::StrCat("fusecomm-job-", geteuid(), "-", absl::Hex(MixHash(0, job)));
  return address;
}

RendezvousAddress RendezvousAddress::ForThisHostOnly(std::string_view why) const {
  RendezvousAddress local = OfLocalSocket(absl::StrCat(where_.port));
  local.text_ = absl::StrCat(text_, ", which is closed to other hosts (", why, ")");
  return local;
}

bool RendezvousAddress::IsOnThisHost() const {
  const std::vector<InterfaceAddress> own = InterfaceAddresses();
  return std::ranges::any_of(
      Resolve().value_or(std::vector<SocketAddress>()), [&](const SocketAddress& address) {
        const std::string host = PublicHostOf(address);
        return host.empty() || std::ranges::count(own, host, &InterfaceAddress::address) > 0;
      });
}

absl::StatusOr<RendezvousAddress> RendezvousAddress::Of(const RankInfo& rank_info) {
  if (rank_info.rendezvous.empty()) {
    if (rank_info.all_local && !rank_info.job.empty()) return OfLocalSocket(rank_info.job);
    return Invalid(
        "the ranks cannot find each other: set FUSECOMM_RENDEZVOUS to host:port, "
        "with rank 0's host and a free port on it");
  }
  RendezvousAddress address;
  FUSECOMM_ASSIGN_OR_RETURN(address.where_, ParseHostPort(rank_info.rendezvous));
  if (rank_info.all_local) address.where_.host = "127.0.0.1";
  address.text_ = JoinHostPort(address.where_.host, address.where_.port);
  return address;
}

absl::StatusOr<std::vector<SocketAddress>> RendezvousAddress::Resolve() const {
  if (is_local_socket()) return std::vector{LocalAddress(local_name_)};
  return ResolveAddress(where_.host, where_.port);
}

// A host often resolves its own name to an address that others cannot reach, or not at all. And an
// address that it does not have is a proxy's, or one that is translated to its own.
absl::StatusOr<Descriptor> RendezvousAddress::Listen() const {
  const bool is_own = is_local_socket() || (IsNumeric(where_.host) && IsOnThisHost());
  if (!is_own) return fusecomm::Listen(WildcardAddress(where_.port));
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<SocketAddress> own, Resolve());
  return fusecomm::Listen(own[0]);
}

}  // namespace fusecomm
