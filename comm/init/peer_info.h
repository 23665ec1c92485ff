// What each rank tells all others at start-up, and what follows from it.
#pragma once

#include <span>
#include <string>

#include "comm/core/topology.h"
#include "comm/init/settings.h"

namespace fusecomm {

struct PeerInfo {
  uint64_t runtime_id;
  uint64_t token;
  std::string shared_settings;  // Pairs of a name and a value, on which ranks must agree.
  std::string host;
  std::string kernel;
  std::string cores;  // One bit each.
  uint64_t quota_millicores;
  std::string ucx_segments;
  uint64_t pid;

  static PeerInfo Own(uint64_t runtime_id, const Settings& settings, int rank);
  static PeerInfo Decode(std::string_view bytes);
  std::string Encode() const;
};

// Whether the ranks under `kernel` outnumber the cores that they have between them.
bool IsCrowded(std::span<const PeerInfo> peers, std::string_view kernel);

// Fails if the ranks disagree on their settings.
absl::StatusOr<Topology> TopologyOf(std::span<const PeerInfo> peers, BackendChoice backend);

}  // namespace fusecomm
