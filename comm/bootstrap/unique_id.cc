#include "comm/bootstrap/unique_id.h"

#include "comm/bootstrap/hub.h"
#include "comm/bootstrap/spoke.h"
#include "comm/core/wire.h"
#include "comm/membership/secret.h"
#include "comm/os/machine.h"
#include "comm/os/thread.h"
#include "comm/transport/tcp/address.h"

namespace fusecomm {
namespace {

// The world size is not known yet.
constexpr size_t kMostArrivingAtOnce = 512;

struct UniqueId {
  std::string job;
  std::string secret;
  tcp::Address address;

  std::string Encode() const {
    const std::string body = WireWriter().Text(job).Text(secret).Text(address.Encode()).bytes();
    return WireWriter().Number(MixHash(kProtocolVersion, body)).Text(body).bytes();
  }

  static absl::StatusOr<UniqueId> Decode(std::string_view bytes) {
    WireReader outer(bytes);
    const uint64_t checksum = outer.Number();
    const std::string_view body = outer.Text();
    if (body.empty() || checksum != MixHash(kProtocolVersion, body)) {
      return Invalid("the unique id is not from this release's fusecomm_get_unique_id(), or only ",
                     "a part of its ", kUniqueIdBytes, " bytes was copied");
    }
    WireReader reader(body);
    return UniqueId{std::string(reader.Text()), std::string(reader.Text()),
                    tcp::Address::Decode(reader.Text())};
  }
};

// The rounds end when a rank leaves, which it does when it has its communicator.
void Serve(Hub& hub, Duration lifetime) try {
  for (Deadline deadline(lifetime); hub.Round("", deadline).ok();) {
  }
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the ranks see the hub go.
}

}  // namespace

absl::StatusOr<std::string> MakeUniqueId(tcp::PortRange ports,
                                         std::span<const std::string> interfaces,
                                         Duration lifetime) {
  const std::string given = EnvironmentVariable("FUSECOMM_SECRET").value_or("");
  UniqueId id{.job = RandomBytes(sizeof(uint64_t)),
              .secret = IsBlank(given) ? Key::Random().Hex() : ""};
  FUSECOMM_ASSIGN_OR_RETURN(id.address, tcp::Address::Own(InterfaceAddresses(), "", interfaces));
  const bool on_loopback = id.address.hosts.empty() || RankInfoIfLaunched().all_local;
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor listener, tcp::ListenWithin(ports, on_loopback));
  id.address.port = PortOf(listener);
  while (id.Encode().size() > kUniqueIdBytes) id.address.hosts.pop_back();

  FUSECOMM_ASSIGN_OR_RETURN(
      Acceptor acceptor,
      AcceptorFor(std::move(listener), IsBlank(given) ? id.secret : given, kMostArrivingAtOnce));
  auto hub = std::make_unique<Hub>(std::move(acceptor), "the unique id's port", id.job);
  StartThread("fusecomm-id", [hub = std::move(hub), lifetime] { Serve(*hub, lifetime); }).detach();
  return id.Encode();
}

absl::StatusOr<std::unique_ptr<Bootstrap>> MakeUniqueIdBootstrap(std::string_view id,
                                                                 RankInfo rank_info) {
  FUSECOMM_ASSIGN_OR_RETURN(const UniqueId known, UniqueId::Decode(id));
  rank_info.job = known.job;
  if (!known.secret.empty()) rank_info.secret = known.secret;
  std::vector<SocketAddress> addresses;
  for (const std::string& host :
       tcp::HostsToTry(known.address, {.network = tcp::OwnNetwork()}, InterfaceAddresses())) {
    FUSECOMM_ASSIGN_OR_RETURN(const std::vector<SocketAddress> resolved,
                              ResolveAddress(host, known.address.port));
    addresses.push_back(resolved[0]);
  }
  return std::make_unique<Spoke>(
      std::move(rank_info),
      HubAddress{addresses[0].text, [addresses] { return addresses; }, /*is_rank_zero=*/false});
}

}  // namespace fusecomm
