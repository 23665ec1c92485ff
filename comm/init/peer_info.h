// What each rank tells all others at start-up, and what follows from it.
#pragma once

#include <span>
#include <string>

#include "comm/core/topology.h"
#include "comm/init/runtime.h"
#include "comm/init/settings.h"
#include "comm/os/processes.h"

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
  ProcessId process;
  uint64_t network;
  std::string rdma_obstacle;  // Empty if RDMA is worth trying.

  static PeerInfo Own(const Runtime& runtime, const Settings& settings);
  static PeerInfo Decode(std::string_view bytes);
  std::string Encode() const;
};

// Whether the ranks under `kernel` outnumber the cores that they have between them.
bool IsCrowded(std::span<const PeerInfo> peers, std::string_view kernel);

// Which ranks could share memory.
Topology HostsOf(std::span<const PeerInfo> peers);

// Which ranks do. Fails if the ranks disagree on their settings.
absl::StatusOr<Topology> TopologyOf(std::span<const PeerInfo> peers, BackendChoice backend);

}  // namespace fusecomm
