// The pretended network of one communicator.
//
// SHARP needs two nodes, and a plug-in in NCCL_NET_PLUGIN on each; this library is one. The switch
// then works, unless DOUBLES_FABRIC is one of these:
//   no-device        The plug-in finds none.
//   all-reduce-only  It has no iallgather and ireducescatter (ncclTopoTuneModel).
//   refusing         The switch refuses every node, and NCCL goes on with a warning.
//   refusing-node-1  The other nodes wait for that one for as long as it lives (ncclCollNetSetup).
//   except-rank-1    That rank's NCCL chooses another algorithm.
//   stuck            Its sums never end.
// "nvls" adds NVLink SHARP to a single node.
#pragma once

#include <nccl.h>

#include <optional>

#include "tests/doubles/profiler.h"
#include "tests/doubles/wire.h"

namespace fusecomm::doubles {

// For ncclGetLastError, which ncclDebugLog feeds whatever NCCL_DEBUG is.
inline const char* last_warning = "";

class Fabric {
 public:
  explicit Fabric(const ncclConfig_t& config);
  ~Fabric();
  Fabric(const Fabric&) = delete;

  bool offers_collnet() const { return offers_collnet_; }
  // Once all ranks have joined.
  void Connect(const ncclConfig_t& config, const Wire& wire, int ranks, int rank);
  // Whether it waits for a refused node, or has. Freeing it then crashes (sharedFree).
  bool is_half_connected() const { return is_half_connected_; }
  bool is_stuck() const;

  // Chooses an algorithm, and tells the profiler. False if there is none.
  bool Announce(const char* function, size_t count, size_t bytes, ncclRedOp_t op) const;

 private:
  bool uses_plugin_ = false;
  bool offers_collnet_ = false;
  bool has_switch_ = false;
  bool is_half_connected_ = false;
  int nodes_ = 0;
  int ranks_ = 0;
  std::optional<Profiler> profiler_;
};

}  // namespace fusecomm::doubles
