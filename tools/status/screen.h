// A job's report as text that fits a screen, however many ranks it has.
#pragma once

#include <string>

#include "tools/status/report.h"

namespace fusecomm::tools {

std::string Screen(const JobReport& report);

}  // namespace fusecomm::tools
