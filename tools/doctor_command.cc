#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "comm/core/text.h"
#include "comm/diagnosis.h"
#include "comm/kernels/targets.h"
#include "comm/os/machine.h"
#include "tools/command.h"

namespace fusecomm::tools {
namespace {

Json ToJson(const Finding& finding) {
  Json entry = {{"available", finding.status.ok()}};
  if (!finding.status.ok()) entry["reason"] = finding.status.message();
  if (!finding.version.empty()) entry.update({{"version", finding.version}, {"library", finding.library}});
  if (!finding.transports.empty()) entry["transports"] = finding.transports;
  return entry;
}

void Print(const Finding& finding) {
  absl::PrintF("%-14s %s\n", finding.backend, finding.status.ok() ? "available" : absl::StrCat("missing: ", finding.status.message()));
  if (!finding.version.empty()) absl::PrintF("%-14s version %s, from %s\n", "", finding.version, finding.library);
  if (!finding.transports.empty()) absl::PrintF("%-14s transports: %s\n", "", absl::StrJoin(finding.transports, " "));
}

class DoctorCommand final : public Command {
 public:
  void Declare(Flags& flags) override { DeclareJson(flags, json_); }

  Outcome Run() override {
    const std::vector<Finding> findings = DiagnoseBackends();
    const std::string_view vector_target = kernels::AvailableTargets().front().name;
    const size_t room = AvailableMemoryBytes();
    const size_t cores = AllowedCores().size();
    if (json_) {
      Json report = {{"version", fusecomm_version()}, {"cores", cores}, {"vector_target", vector_target}, {"shared_memory_bytes", room}};
      for (const Finding& finding : findings) report["backends"][finding.backend] = ToJson(finding);
      PrintJson(report);
      return 0;
    }
    absl::PrintF("%-14s %s\n%-14s %d, with %s vectors\n", "fusecomm", fusecomm_version(), "cores", cores, vector_target);
    absl::PrintF("%-14s room for %s; the size of /dev/shm does not matter\n", "shared memory", FormatBytes(room));
    std::ranges::for_each(findings, Print);
    return 0;
  }

 private:
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeDoctorCommand() { return std::make_unique<DoctorCommand>(); }

}  // namespace fusecomm::tools
