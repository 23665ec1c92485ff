#include "comm/bootstrap/rendezvous_address.h"

#include <arpa/inet.h>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "comm/core/numbers.h"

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
  return parsed;
}

absl::StatusOr<RendezvousAddress> RendezvousAddressOf(const RankInfo& rank_info) {
  if (rank_info.rendezvous.empty()) {
    if (!rank_info.all_local || rank_info.job.empty()) {
      return Invalid(
          "the ranks cannot find each other: set FUSECOMM_RENDEZVOUS to host:port, "
          "with rank 0's host and a free port on it");
    }
    const SocketAddress local = LocalAddress(
        absl::StrCat("fusecomm-job-", geteuid(), "-", absl::Hex(MixHash(0, rank_info.job))));
    return RendezvousAddress{local, {local}};
  }
  FUSECOMM_ASSIGN_OR_RETURN(HostPort where, ParseHostPort(rank_info.rendezvous));
  if (rank_info.all_local || where.host == "localhost") where.host = "127.0.0.1";
  RendezvousAddress address;
  FUSECOMM_ASSIGN_OR_RETURN(address.connect, ResolveAddress(where.host, where.port));
  address.listen = address.connect[0];
  if (IsNumeric(where.host)) return address;
  // A host often resolves its own name to an address that others cannot reach.
  const bool ipv4 = address.listen.storage.ss_family == AF_INET;
  FUSECOMM_ASSIGN_OR_RETURN(const std::vector<SocketAddress> everywhere,
                            ResolveAddress(ipv4 ? "0.0.0.0" : "::", where.port));
  address.listen = everywhere[0];
  return address;
}

}  // namespace fusecomm
