// The handles of fusecomm/sync.h.
#pragma once

#include <memory>

#include "capi/boundary.h"
#include "fusion/gradient_sync.h"

struct fusecomm_plan {
  const fusecomm::Plan* plan;
  std::unique_ptr<fusecomm::Plan> owned;  // Unless a sync owns it.
};

struct fusecomm_sync {
  std::unique_ptr<fusecomm::GradientSync> sync;
  fusecomm_plan plan;
};
