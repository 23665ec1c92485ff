#include "tools/commands/command.h"

#include <iostream>
#include <nlohmann/json.hpp>

#include "comm/bootstrap/launcher.h"
#include "comm/init/settings.h"
#include "tools/input/checkpoint.h"
#include "tools/input/models.h"
#include "tools/input/values.h"
#include "tools/launch/launch.h"

namespace fusecomm::tools {
namespace {

int Complain(std::string_view message, bool bad_usage) {
  std::cerr << absl::StrCat("fusecomm: ", message,
                            "\n");  // In one piece, since ranks share stderr.
  return bad_usage ? kExitBadUsage : kExitFailure;
}

}  // namespace

int ExitStatusOf(const std::function<Outcome()>& body) {
  try {
    const Outcome outcome = body();
    if (!std::cout.flush()) return Complain("cannot write to standard output", false);
    return outcome.ok()
               ? *outcome
               : Complain(outcome.status().message(), absl::IsInvalidArgument(outcome.status()));
  } catch (const cpp::Error& error) {
    return Complain(error.what(), error.status() == FUSECOMM_INVALID_ARGUMENT);
  } catch (const std::bad_alloc&) {
    return Complain("out of memory", false);
  } catch (const std::exception& error) {
    return Complain(error.what(), false);
  }
}

void DeclareJson(CLI::App& app, bool& json) {
  app.add_flag("--json", json, "Print one JSON object, and nothing else");
}

void PrintJson(const Json& object) {
  std::cout << object.dump(-1, ' ', false, Json::error_handler_t::replace) << "\n";
}

void ModelFlags::Declare(CLI::App& app) {
  app.add_option("--model", model_, "A built-in model: " + ModelNames())->type_name("NAME");
  app.add_option("--tensors", files_,
                 "TSV or CSV tables of name, shape and dtype; .safetensors files, their index or "
                 "their folder")
      ->type_name("FILE");
  AddParsed(app, "--dtype", "DTYPE",
            "Give all floating-point tensors this dtype, as training does with a checkpoint's",
            [this](const std::string& text) {
              FUSECOMM_ASSIGN_OR_RETURN(dtype_, ParseDType(text));
              return IsFloat(*dtype_)
                         ? absl::OkStatus()
                         : Invalid("gradients are float32, float64, float16 or bfloat16, not ",
                                   Name(*dtype_));
            });
}

std::string ModelFlags::name() const {
  if (files_.size() > 1) return absl::StrCat(files_[0], " and ", files_.size() - 1, " more");
  return files_.empty() ? model_ : files_[0];
}

absl::StatusOr<Parameters> ModelFlags::Read() const {
  if (model_.empty() == files_.empty()) {
    return Invalid("give either --model NAME (", ModelNames(), ") or --tensors FILE");
  }
  if (!model_.empty()) {
    FUSECOMM_ASSIGN_OR_RETURN(std::vector<Tensor> tensors, ModelTensors(model_));
    return SelectParameters(StoredTensors::Listed(std::move(tensors)), dtype_);
  }
  FUSECOMM_ASSIGN_OR_RETURN(StoredTensors stored, ReadCheckpoint(files_));
  Parameters parameters = SelectParameters(std::move(stored), dtype_);
  if (parameters.tensors.empty() && !parameters.left_out.empty())
    return Invalid(name(), " holds no parameters, only such as ", parameters.left_out[0].reason);
  return parameters;
}

void JobFlags::Declare(CLI::App& app) {
  AddInteger(app, "--ranks", ranks, 1, kMaxLaunchedRanks,
             "Start this many local ranks; without it, join a launcher's job");
  AddChoice(app, "--device", memory, {"cpu", "cuda"}, "Where the data is (default: cpu)");
  AddChoice(app, "--sharp", sharp, {"off", "auto", "require"},
            "Whether GPUs reduce in the switch (default: FUSECOMM_SHARP, or off)");
  app.add_flag("--reproducible", reproducible, "GPUs sum in the fixed order too");
  AddNumber(app, "-T,--timeout", timeout_seconds,
            "Seconds that a call may take (default: FUSECOMM_TIMEOUT, or 1800)");
}

Outcome JobFlags::Run(const std::function<Outcome()>& body) const {
  FUSECOMM_RETURN_IF_ERROR(
      Settings::FromEnvironment().status());  // Once, rather than by every rank.
  if (sharp == 2 && memory == FUSECOMM_HOST)
    return Unsupported("SHARP is required, but it works only on a GPU; add --device cuda");
  if (ranks > 0)
    return RunRanks({.ranks = ranks}, /*pass_bad_usage=*/true, [&] { return ExitStatusOf(body); });
  FUSECOMM_ASSIGN_OR_RETURN(const std::optional<RankInfo> rank_info, RankInfoFromEnvironment());
  if (!rank_info)
    return Invalid("give --ranks N, or start this with fusecomm run, torchrun, mpirun or srun");
  return body();
}

BenchmarkGroup JobFlags::Join() const {
  return {{.struct_size = sizeof(fusecomm_comm_options),
           .timeout_seconds = timeout_seconds,
           .sharp = sharp < 0 ? FUSECOMM_SHARP_DATA_PARALLEL : FUSECOMM_SHARP_OFF + sharp,
           .reproducible = reproducible ? 1 : 0},
          memory};
}

Outcome RunRanks(const LaunchOptions& options, bool pass_bad_usage,
                 const std::function<int()>& body) {
  constexpr int kShellSignalBase = 128;
  FUSECOMM_ASSIGN_OR_RETURN(const JobEnd end, LaunchRanks(options, body));
  if (end.ok()) return 0;
  if (end.interrupt != 0) {
    Complain(end.Describe() + "; all ranks were ended", false);
    return kShellSignalBase + end.interrupt;
  }
  if (pass_bad_usage && end.exit_code == kExitBadUsage) return kExitBadUsage;
  return Complain("the first failure: " + end.Describe(), false);
}

std::string WithCommas(size_t number) {
  std::string text = std::to_string(number);
  for (size_t end = text.size(); end > 3; end -= 3) text.insert(end - 3, ",");
  return text;
}

}  // namespace fusecomm::tools
