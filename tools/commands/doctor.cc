#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "comm/bootstrap/launcher.h"
#include "comm/core/text.h"
#include "comm/init/diagnosis.h"
#include "comm/init/settings.h"
#include "comm/memory/host/targets.h"
#include "comm/os/machine.h"
#include "tools/commands/command.h"

namespace fusecomm::tools {
namespace {

Json ToJson(const BackendDiagnosis& diagnosis) {
  Json entry = {{"available", diagnosis.status.ok()}};
  if (!diagnosis.status.ok()) entry["reason"] = diagnosis.status.message();
  if (!diagnosis.version.empty())
    entry.update({{"version", diagnosis.version}, {"library", diagnosis.library}});
  if (!diagnosis.transports.empty()) entry["transports"] = diagnosis.transports;
  return entry;
}

void Print(const BackendDiagnosis& diagnosis) {
  absl::PrintF(
      "%-14s %s\n", diagnosis.backend,
      diagnosis.status.ok() ? "available" : absl::StrCat("missing: ", diagnosis.status.message()));
  if (!diagnosis.version.empty())
    absl::PrintF("%-14s version %s, from %s\n", "", diagnosis.version, diagnosis.library);
  if (!diagnosis.transports.empty())
    absl::PrintF("%-14s transports: %s\n", "", absl::StrJoin(diagnosis.transports, " "));
}

std::vector<std::string> Warnings() {
  const absl::StatusOr<std::optional<RankInfo>> rank_info = RankInfoFromEnvironment();
  std::vector<std::string> warnings;
  for (const absl::Status& status : {rank_info.status(), Settings::FromEnvironment().status()}) {
    if (!status.ok()) warnings.emplace_back(status.message());
  }
  const RankInfo own = rank_info.value_or(std::nullopt).value_or(RankInfo());
  const std::string rendezvous =
      EnvironmentVariable("FUSECOMM_RENDEZVOUS").value_or(own.rendezvous);
  const bool loopback = rendezvous.starts_with("127.") || rendezvous.starts_with("localhost:") ||
                        rendezvous.starts_with("[::1]");
  const bool spans_hosts = !own.all_local && !loopback && (own.size > 1 || !rendezvous.empty());
  if (spans_hosts && !EnvironmentVariable("FUSECOMM_SECRET")) {
    warnings.emplace_back(
        "this job may span hosts, and has no secret: anyone who reaches the rendezvous could join "
        "it; set FUSECOMM_SECRET alike on all ranks");
  }
  return warnings;
}

class DoctorCommand final : public Command {
 public:
  void Declare(CLI::App& app) override { DeclareJson(app, json_); }

  Outcome Run() override {
    const std::vector<BackendDiagnosis> diagnoses = DiagnoseBackends();
    const std::string_view vector_target = kernels::AvailableTargets().front().name;
    const size_t room = AvailableMemoryBytes();
    const size_t cores = AllowedCores().size();
    const std::optional<std::string> obstacle = DiagnoseSharp();
    const std::string_view requested = sharp::kModeNames[static_cast<size_t>(
        Settings::FromEnvironment().value_or(Settings()).data_parallel_sharp)];
    const std::string sharp = obstacle.value_or(
        "nothing here stands in its way; prove it with: fusecomm bench all_reduce --device cuda "
        "--sharp require, on two nodes or more");
    if (json_) {
      Json report = {{"version", fusecomm_version()},
                     {"cores", cores},
                     {"vector_target", vector_target},
                     {"shared_memory_bytes", room}};
      for (const BackendDiagnosis& diagnosis : diagnoses)
        report["backends"][diagnosis.backend] = ToJson(diagnosis);
      report["sharp"] = {{"requested", requested}, {"available", !obstacle}, {"reason", sharp}};
      report["warnings"] = Warnings();
      PrintJson(report);
      return 0;
    }
    absl::PrintF("%-14s %s\n%-14s %d, with %s vectors\n", "fusecomm", fusecomm_version(), "cores",
                 cores, vector_target);
    absl::PrintF("%-14s room for %s; the size of /dev/shm does not matter\n", "shared memory",
                 FormatBytes(room));
    std::ranges::for_each(diagnoses, Print);
    absl::PrintF("%-14s %s%s\n%-14s FUSECOMM_SHARP: %s\n", "sharp", obstacle ? "missing: " : "",
                 sharp, "", requested);
    for (const std::string& warning : Warnings()) absl::PrintF("%-14s %s\n", "warning", warning);
    return 0;
  }

 private:
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeDoctorCommand() { return std::make_unique<DoctorCommand>(); }

}  // namespace fusecomm::tools
