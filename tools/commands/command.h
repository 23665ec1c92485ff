// What the subcommands have in common.
#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "fusecomm.hpp"
#include "fusion/plan/plan.h"
#include "tools/commands/options.h"
#include "tools/input/parameters.h"
#include "tools/launch/launch.h"
#include "tools/measure/benchmark_group.h"

namespace fusecomm::tools {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitBadUsage = 2;

// An exit status; or a failure, which is bad usage if it is Invalid.
using Outcome = absl::StatusOr<int>;
using Json = nlohmann::ordered_json;

class Command {
 public:
  virtual ~Command() = default;
  virtual void Declare(CLI::App& app) = 0;
  virtual Outcome Run() = 0;
};

std::unique_ptr<Command> MakeBatchCommand();
std::unique_ptr<Command> MakeBenchCommand();
std::unique_ptr<Command> MakeDoctorCommand();
std::unique_ptr<Command> MakeGridCommand();
std::unique_ptr<Command> MakeMpiCommand();
std::unique_ptr<Command> MakePipelineCommand();
std::unique_ptr<Command> MakePlanCommand();
std::unique_ptr<Command> MakeRunCommand();
std::unique_ptr<Command> MakeStatusCommand();
std::unique_ptr<Command> MakeSyncCommand();

// Runs `body`, prints its failure or exception to stderr, and returns the exit status.
int ExitStatusOf(const std::function<Outcome()>& body);

void DeclareJson(CLI::App& app, bool& json);
void PrintJson(const Json& object);

// --model or --tensors.
class ModelFlags {
 public:
  void Declare(CLI::App& app);
  absl::StatusOr<Parameters> Read() const;
  std::string name() const;

 private:
  std::string model_;
  std::vector<std::string> files_;
  std::optional<DType> dtype_;
};

// --ranks and the like, for the commands that communicate.
struct JobFlags {
  void Declare(CLI::App& app);
  // Runs `body` in each of --ranks new processes, or here as one rank of a launcher's job.
  Outcome Run(const std::function<Outcome()>& body) const;
  // Collective. The group counts as data-parallel.
  BenchmarkGroup Join() const;

  int ranks = 0;
  fusecomm_memory memory = FUSECOMM_HOST;
  double timeout_seconds = 0;
  int sharp = -1;  // Off, auto or require; negative for FUSECOMM_SHARP.
  bool reproducible = false;
};

// Starts ranks and waits. Reports the first failure; with `pass_bad_usage`, a rank's exit status of
// kExitBadUsage becomes ours.
Outcome RunRanks(const LaunchOptions& options, bool pass_bad_usage,
                 const std::function<int()>& body);

// 1234567 as "1,234,567".
std::string WithCommas(size_t number);

}  // namespace fusecomm::tools
