#include "comm/backend/ucx/whereabouts.h"

#include "comm/core/wire.h"
#include "comm/os/machine.h"
#include "comm/os/socket.h"

namespace fusecomm::ucx {

absl::StatusOr<Whereabouts> OwnWhereabouts(std::span<const int> listeners) {
  const uint64_t token = RandomIdentity();
  FUSECOMM_ASSIGN_OR_RETURN(Descriptor liveness_socket, Occupy(LivenessAddress(token)));
  WireWriter writer;
  writer.Number(token).Text(SharingIdentity());
  for (const int listener : listeners) {
    if (const std::optional<SocketAddress> address = PublicAddressOf(listener))
      writer.Text({reinterpret_cast<const char*>(&address->storage), address->length});
  }
  return Whereabouts{writer.bytes(), std::move(liveness_socket)};
}

bool IsProvenDead(std::string_view whereabouts) {
  WireReader reader(whereabouts);
  const uint64_t token = reader.Number();
  if (reader.Text() == SharingIdentity()) return IsVacant(LivenessAddress(token));
  // All must refuse, since one such as Docker's bridge may be this host's own address too.
  const Time deadline = Now() + std::chrono::milliseconds(50);
  bool is_dead = !reader.done();
  while (is_dead && !reader.done()) {
    SocketAddress address{};
    address.length =
        reader.Text().copy(reinterpret_cast<char*>(&address.storage), sizeof(address.storage));
    is_dead = Refuses(address, deadline);
  }
  return is_dead;
}

bool MayComeWithinReach(std::string_view whereabouts) {
  WireReader reader(whereabouts);
  reader.Number();
  return reader.Text() != SharingIdentity() && !reader.done() && !IsProvenDead(whereabouts);
}

}  // namespace fusecomm::ucx
