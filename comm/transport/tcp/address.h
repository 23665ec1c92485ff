// Where a process listens, and in which order to try its addresses.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "comm/os/interfaces.h"

namespace fusecomm::tcp {

struct Address {
  uint64_t network = 0;  // Equal for processes that share a loopback interface.
  int port = 0;
  std::vector<std::string> hosts;  // Numeric.
  bool first_is_proven = false;    // The job was reached from it.

  // `proven` may be empty. Unless `interfaces` is, it lists the only ones to use.
  static absl::StatusOr<Address> Own(std::span<const InterfaceAddress> all,
                                     const std::string& proven,
                                     std::span<const std::string> interfaces);

  std::string Encode() const;
  static Address Decode(std::string_view bytes);
};

uint64_t OwnNetwork();

// The peer's hosts, the most promising first. A wrong one costs only time, since whoever answers
// there cannot prove the key.
std::vector<std::string> HostsToTry(const Address& peer, const Address& own,
                                    std::span<const InterfaceAddress> own_interfaces);

}  // namespace fusecomm::tcp
