#include "comm/monitor/comm_view.h"

#include <nlohmann/json.hpp>

namespace fusecomm {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CallView, text, order, is_pending, seconds, sequence, peer)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankView, rank, pid, process, has_left, failure, collectives,
                                   calls)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CommView, id, is_group, age_seconds, runtime_ids, pids, hosts,
                                   ranks)

std::string Encode(const std::vector<CommView>& comms) {
  return nlohmann::json(comms).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::vector<CommView> DecodeViews(std::string_view bytes) {
  const auto parsed = nlohmann::json::parse(bytes, nullptr, /*allow_exceptions=*/false);
  return parsed.is_array() ? parsed.get<std::vector<CommView>>() : std::vector<CommView>();
}

}  // namespace fusecomm
