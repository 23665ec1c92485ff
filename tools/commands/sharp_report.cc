#include "tools/commands/sharp_report.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "comm/core/text.h"
#include "sharp/policy.h"
#include "sharp/verdict.h"

namespace fusecomm::tools {

Json SharpJson(fusecomm_comm* comm) {
  const fusecomm_sharp_status status = cpp::Get(fusecomm_comm_get_sharp, comm);
  return {{"requested", sharp::kModeNames[status.requested - FUSECOMM_SHARP_OFF]},
          {"active", sharp::kStateNames[status.active]},
          {"nvls", sharp::kStateNames[status.nvls]},
          {"reduce_scatter", sharp::kStateNames[status.reduce_scatter]},
          {"all_gather", sharp::kStateNames[status.all_gather]},
          {"smallest_bytes", status.smallest_bytes},
          {"largest_bytes", status.largest_bytes},
          {"in_switch", status.in_switch},
          {"fallbacks", status.fallbacks},
          {"reason", status.reason}};
}

std::string SharpLine(fusecomm_comm* comm, std::string_view prefix) {
  const fusecomm_sharp_status status = cpp::Get(fusecomm_comm_get_sharp, comm);
  if (status.requested == FUSECOMM_SHARP_OFF) return "";
  const std::string sizes = status.largest_bytes == 0
                                ? ""
                                : absl::StrCat(", from ", FormatBytes(status.smallest_bytes),
                                               " to ", FormatBytes(status.largest_bytes));
  return absl::StrFormat(
      "%sSHARP: requested %s, active %s%s (%d collectives in the switch, %d fallbacks); NVLS "
      "%s%s%s\n",
      prefix, sharp::kModeNames[status.requested - FUSECOMM_SHARP_OFF],
      sharp::kStateNames[status.active], sizes, status.in_switch, status.fallbacks,
      sharp::kStateNames[status.nvls], *status.reason == '\0' ? "" : "; ", status.reason);
}

}  // namespace fusecomm::tools
