#include "comm/memory/host/targets.h"

#include "hwy/targets.h"

namespace fusecomm::kernels {

std::vector<Target> AvailableTargets() {
  std::vector<Target> targets;
  for (const int64_t bit : hwy::SupportedAndGeneratedTargets()) {
    targets.push_back({bit, hwy::TargetName(bit)});
  }
  return targets;
}

}  // namespace fusecomm::kernels
