// The pretended network, and what NCCL tells a profiler plug-in about it.
//
// DOUBLES_FABRIC is "sharp", "nvls", or "sharp-refusing-rank-1". Anything else falls back silently.
// SHARP also needs NCCL_NET_PLUGIN to name this library, and two nodes.
#pragma once

#include <nccl.h>

namespace fusecomm::doubles {

class Fabric {
 public:
  Fabric(const ncclConfig_t& config, int nodes, int ranks, int rank);

  // Chooses an algorithm, and tells the profiler.
  void Announce(const char* function, size_t bytes, ncclRedOp_t op) const;

 private:
  bool has_sharp_ = false;
  bool has_nvls_ = false;
  void* profiler_context_ = nullptr;
  int event_mask_ = 0;
};

}  // namespace fusecomm::doubles
