// What the user has told UCX, which no default of ours may override.
#pragma once

#include <optional>
#include <string>

namespace fusecomm::ucx {

// The value of a setting such as "UCX_TLS", from the environment or else from a ucx.conf.
std::optional<std::string> UserSetting(const std::string& name);

}  // namespace fusecomm::ucx
