#include "comm/backend/ucx/whereabouts.h"

#include "comm/core/wire.h"
#include "comm/os/machine.h"
#include "comm/os/socket.h"

namespace fusecomm::ucx {

std::string OwnWhereabouts(std::span<const int> listeners) {
  WireWriter writer;
  writer.Text(SharingIdentity());
  for (const int listener : listeners) {
    if (const std::optional<SocketAddress> address = PublicAddressOf(listener))
      writer.Text({reinterpret_cast<const char*>(&address->storage), address->length});
  }
  return writer.bytes();
}

// All of them, since one such as Docker's bridge may be this host's own address too.
bool IsProvenDead(std::string_view whereabouts) {
  WireReader reader(whereabouts);
  if (reader.Text() == SharingIdentity()) return true;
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
  reader.Text();
  return !reader.done() && !IsProvenDead(whereabouts);
}

}  // namespace fusecomm::ucx
