// The fusecomm command: parses the arguments, and runs a subcommand.
#include <CLI/App.hpp>
#include <array>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/internal/damerau_levenshtein_distance.h"
#include "tools/commands/command.h"

namespace fusecomm::tools {
namespace {

struct Subcommand {
  const char* name;
  const char* summary;
  std::unique_ptr<Command> (*make)();
};

constexpr auto kSubcommands = std::to_array<Subcommand>({
    {"sync", "Average a model's gradients, fused and unfused, and verify every element",
     MakeSyncCommand},
    {"plan", "Show how a model's gradients are packed into buckets", MakePlanCommand},
    {"bench", "Time and check a collective, with the flags and columns of nccl-tests",
     MakeBenchCommand},
    {"run", "Start local ranks of a program: run -n N -- PROGRAM ARGS", MakeRunCommand},
    {"mpi", "Under mpirun: run an MPI program with its collectives on fusecomm", MakeMpiCommand},
    {"status", "Show what each rank of a running job is doing, and who waits for whom",
     MakeStatusCommand},
    {"pipeline", "Simulate, draw or run a pipeline schedule, with overlap off and on",
     MakePipelineCommand},
    {"grid", "Show the tensor-, data-, pipeline- and sharding-parallel groups", MakeGridCommand},
    {"batch", "Work out global batch, micro-batch, accumulation and steps", MakeBatchCommand},
    {"doctor", "Report what this machine offers, and what to do about what is missing",
     MakeDoctorCommand},
});

absl::Status Unknown(const std::string& word) {
  const auto distance =
      [lower = absl::AsciiStrToLower(word.substr(0, 100))](const Subcommand& subcommand) {
        return lower.starts_with(subcommand.name) ||
                       std::string_view(subcommand.name).starts_with(lower)
                   ? 0
                   : absl::strings_internal::CappedDamerauLevenshteinDistance(lower,
                                                                              subcommand.name, 99);
      };
  return Invalid("there is no subcommand '", word, "'; did you mean '",
                 std::ranges::min(kSubcommands, {}, distance).name, "'? (see --help)");
}

Outcome Main(int argc, char** argv) {
  CLI::App parser("Fast, reproducible communication for distributed training.", "fusecomm");
  parser.set_version_flag("--version", std::string("fusecomm ") + fusecomm_version());
  parser.require_subcommand(0, 1);
  std::vector<std::pair<CLI::App*, std::unique_ptr<Command>>> commands;
  for (const Subcommand& subcommand : kSubcommands) {
    auto& [its_parser, command] = commands.emplace_back(
        parser.add_subcommand(subcommand.name, subcommand.summary), subcommand.make());
    command->Declare(*its_parser);
  }
  try {
    parser.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return parser.exit(request);
  } catch (const CLI::ParseError& error) {
    if (argc > 1 && argv[1][0] != '-' && parser.get_subcommands().empty()) return Unknown(argv[1]);
    return Invalid(error.what(), " (see --help)");
  }
  for (const auto& [its_parser, command] : commands) {
    if (its_parser->parsed()) return command->Run();
  }
  std::cerr << parser.help();
  return kExitBadUsage;
}

}  // namespace
}  // namespace fusecomm::tools

int main(int argc, char** argv) {
  return fusecomm::tools::ExitStatusOf([&] { return fusecomm::tools::Main(argc, argv); });
}
