// Notices ranks that die during a start-up through a store, which has no connection that could
// close.
#pragma once

#include <map>
#include <string>

#include "comm/bootstrap/store.h"
#include "comm/os/private_socket.h"

namespace fusecomm {

// Each rank holds a local address while it lives, and lists it in the store for its neighbours on
// the host. Heartbeats would reach further, but cannot tell a slow rank from a dead one.
class DeathWatch {
 public:
  // `prefix` sets this start-up's keys apart.
  static absl::StatusOr<DeathWatch> Join(Store& store, const std::string& prefix, int rank);

  // Whether that start-up had failed before this process began, as one before a restart has.
  static absl::StatusOr<bool> IsFromEarlierLaunch(Store& store, const std::string& prefix);

  // Fails that start-up, and this call, if the holder of `identity` is on this host and still in
  // it.
  static absl::Status RefuseDuplicate(Store& store, const std::string& prefix, int rank,
                                      std::string_view identity);

  // What another rank needs to watch this one, for ways of telling that lose nothing.
  const std::string& identity() const { return identity_; }
  void AddPeer(int rank, std::string_view identity);

  // Learns of neighbours that have arrived since.
  absl::Status Refresh();

  // PeerLost if a neighbour has left, for whatever reason. Does not use the store.
  absl::Status CheckLocalPeers() const;

  // Tells every rank why start-up is over, unless another has. Returns the reason that counts.
  absl::Status Announce(const absl::Status& failure);
  absl::Status Announced();

 private:
  struct Neighbour {
    uint64_t token;      // In its address.
    uint64_t listed_at;  // On the wall clock.
  };

  DeathWatch(Store& store, const std::string& prefix);

  Store& store_;
  uint64_t host_;
  std::string identity_;
  std::string neighbours_key_;
  std::string failure_key_;
  PrivateSocket liveness_socket_;
  std::map<int, Neighbour> neighbours_;
};

absl::Status DuplicateRank(int rank);

}  // namespace fusecomm
