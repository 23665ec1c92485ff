// What `fusecomm pipeline --choose` prints.
#pragma once

#include <string>
#include <vector>

#include "pipeline/ranking.h"

namespace fusecomm::tools {

// In the order of pipeline::Order.
inline const std::vector<std::string> kScheduleWords = {"1f1b", "afab", "zb-h1", "zb-v"};

void PrintRanking(const std::vector<pipeline::Candidate>& ranking, bool json);

}  // namespace fusecomm::tools
