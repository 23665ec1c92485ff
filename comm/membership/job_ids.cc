#include "comm/membership/job_ids.h"

#include <map>

#include "comm/core/wire.h"
#include "comm/os/machine.h"

namespace fusecomm {

std::string OwnJobIds() {
  constexpr size_t kLongestId = 500;
  WireWriter ids;
  const auto add = [&](const char* variable) {
    const std::string id = EnvironmentVariable(variable).value_or("none");  // torchrun's default.
    if (id != "none") ids.Text(variable).Text(id.substr(0, kLongestId));
    return id != "none";
  };
  if (add("FUSECOMM_JOB_ID")) return ids.bytes();
  // Steps of one scheduler's job have different PMIx namespaces, and may still form one job here.
  std::ranges::any_of(std::array{"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PMIX_NAMESPACE"}, add);
  add("TORCHELASTIC_RUN_ID");
  return ids.bytes();
}

absl::Status CheckSameJob(std::string_view ids_here, std::string_view ids_of_newcomer) {
  std::map<std::string_view, std::string_view> here;
  for (WireReader reader(ids_here); !reader.done();) {
    const std::string_view variable = reader.Text();
    here[variable] = reader.Text();
  }
  for (WireReader reader(ids_of_newcomer); !reader.done();) {
    const auto own = here.find(reader.Text());
    if (const std::string_view theirs = reader.Text(); own != here.end() && own->second != theirs) {
      return Mismatch(own->first, " is ", own->second, " for the job and ", theirs,
                      " for the newcomer; if they are meant to be one job, give all its ranks one "
                      "FUSECOMM_JOB_ID");
    }
  }
  return absl::OkStatus();
}

}  // namespace fusecomm
