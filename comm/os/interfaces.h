// This machine's network addresses, as numeric text.
#pragma once

#include <string>
#include <vector>

#include "comm/os/socket.h"

namespace fusecomm {

struct InterfaceAddress {
  std::string interface;
  std::string address;
  int prefix_bits = 0;
  bool is_loopback = false;

  // Whether `other` is in its subnet.
  bool Covers(const std::string& other) const;
};

// Of the interfaces that are up, without IPv6's link-local ones. IPv4 addresses come first.
std::vector<InterfaceAddress> InterfaceAddresses();

// Empty for an address that means nothing to another host.
std::string PublicHostOf(const SocketAddress& address);

// The address from which this machine would reach `host`, or nothing. It sends no packet there.
std::string SourceAddressTowards(const std::string& host);

}  // namespace fusecomm
