// A communicator's SHARP status, as `sync` and `bench` show it.
#pragma once

#include <string>

#include "tools/commands/command.h"

namespace fusecomm::tools {

Json SharpJson(fusecomm_comm* comm);
// One line; empty unless SHARP was requested.
std::string SharpLine(fusecomm_comm* comm, std::string_view prefix = "");

}  // namespace fusecomm::tools
