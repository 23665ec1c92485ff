// Makes sure that all ranks have the same plan.
#pragma once

#include <span>
#include <string>

#include "comm/communicator.h"
#include "fusion/plan/plan.h"

namespace fusecomm {

struct NamedSetting {
  std::string name;
  std::string value;
};

// Collective. If plans or `settings` differ, every rank gets an error that names the first tensor
// or setting that does. The communicator stays usable.
absl::Status AgreeOnPlan(Communicator& comm, const Plan& plan,
                         std::span<const NamedSetting> settings);

}  // namespace fusecomm
