// The pretended network, and what NCCL tells a profiler plug-in about it.
//
// SHARP needs NCCL_NET_PLUGIN to name this library, two nodes, and one of these in DOUBLES_FABRIC:
//   sharp
//   sharp-for-all-reduce   Without iallgather and ireducescatter (ncclTopoTuneModel).
//   sharp-except-rank-1    That rank's NCCL chooses another algorithm.
//   sharp-refusing-node-1  The other nodes wait for it for ever (ncclCollNetSetup).
// With "no-device" the plug-in finds none. "nvls" has NVLink SHARP. Anything else falls back
// silently.
#pragma once

#include <nccl.h>

#include "tests/doubles/wire.h"

namespace fusecomm::doubles {

class Fabric {
 public:
  Fabric(const ncclConfig_t& config, const Wire& wire, int ranks, int rank);
  ~Fabric();
  Fabric(const Fabric&) = delete;

  bool stalls() const { return stalls_; }
  // Chooses an algorithm, and tells the profiler.
  void Announce(const char* function, size_t bytes, ncclRedOp_t op) const;

 private:
  bool has_sharp_ = false;
  bool has_nvls_ = false;
  bool stalls_ = false;
  void* profiler_context_ = nullptr;
  int event_mask_ = 0;
};

}  // namespace fusecomm::doubles
