#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "comm/bootstrap/launcher.h"
#include "comm/core/text.h"
#include "comm/init/diagnosis.h"
#include "comm/init/settings.h"
#include "comm/membership/secret.h"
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

bool HasSecret() { return !IsBlank(EnvironmentVariable("FUSECOMM_SECRET").value_or("")); }

std::vector<std::string> Warnings(const Settings& settings, const RdmaDiagnosis& rdma) {
  std::vector<std::string> warnings;
  for (const absl::Status& status :
       {RankInfoFromEnvironment().status(), Settings::FromEnvironment().status()}) {
    if (!status.ok()) warnings.emplace_back(status.message());
  }
  if (!rdma.devices.empty() && !rdma.status.ok()) {
    warnings.push_back(absl::StrCat("RDMA (", absl::StrJoin(rdma.devices, ", "),
                                    ") is not used: ", rdma.status.message()));
  }
  if (!settings.encrypt)
    warnings.emplace_back(
        "FUSECOMM_ENCRYPT is off: others on the network can read and change the data");
  if (std::error_code ignored; !HasSecret() && std::filesystem::exists(KeyFilePath(), ignored)) {
    if (const absl::Status key = SecretOfUser().status(); !key.ok())
      warnings.emplace_back(key.message());
  }
  return warnings;
}

class DoctorCommand final : public Command {
 public:
  void Declare(CLI::App& app) override { DeclareJson(app, json_); }

  Outcome Run() override {
    const Settings settings = Settings::FromEnvironment().value_or(Settings());
    const std::vector<BackendDiagnosis> diagnoses = DiagnoseBackends(settings);
    const RdmaDiagnosis rdma = DiagnoseRdma(settings);
    const std::string key = HasSecret() ? "FUSECOMM_SECRET" : KeyFilePath();
    const std::string_view vector_target = kernels::AvailableTargets().front().name;
    const size_t room = AvailableMemoryBytes();
    const size_t cores = AllowedCores().size();
    const std::optional<std::string> obstacle = DiagnoseSharp();
    const std::string_view requested =
        sharp::kModeNames[static_cast<size_t>(settings.data_parallel_sharp)];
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
      report["rdma"] = {
          {"devices", rdma.devices}, {"used", rdma.status.ok()}, {"reason", rdma.status.message()}};
      report["key"] = key;
      report["warnings"] = Warnings(settings, rdma);
      PrintJson(report);
      return 0;
    }
    absl::PrintF("%-14s %s\n%-14s %d, with %s vectors\n", "fusecomm", fusecomm_version(), "cores",
                 cores, vector_target);
    absl::PrintF("%-14s room for %s; the size of /dev/shm does not matter\n", "shared memory",
                 FormatBytes(room));
    std::ranges::for_each(diagnoses, Print);
    absl::PrintF("%-14s %s\n%-14s from %s\n", "rdma",
                 rdma.status.ok() ? absl::StrCat(absl::StrJoin(rdma.devices, ", "),
                                                 ", used if all hosts have it")
                                  : absl::StrCat("missing: ", rdma.status.message()),
                 "key", key);
    absl::PrintF("%-14s %s%s\n%-14s FUSECOMM_SHARP: %s\n", "sharp", obstacle ? "missing: " : "",
                 sharp, "", requested);
    for (const std::string& warning : Warnings(settings, rdma))
      absl::PrintF("%-14s %s\n", "warning", warning);
    return 0;
  }

 private:
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeDoctorCommand() { return std::make_unique<DoctorCommand>(); }

}  // namespace fusecomm::tools
