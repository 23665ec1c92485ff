#include <unistd.h>

#include <filesystem>
#include <limits>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "comm/os/machine.h"
#include "comm/os/socket.h"
#include "tools/commands/command.h"
#include "tools/launch/launch.h"

namespace fusecomm::tools {
namespace {

bool IsExecutable(const std::filesystem::path& file) {
  std::error_code ignored;
  return access(file.c_str(), X_OK) == 0 && !std::filesystem::is_directory(file, ignored);
}

bool CanRun(const std::string& program) {
  if (absl::StrContains(program, '/')) return IsExecutable(program);
  const std::vector<std::string> folders =
      absl::StrSplit(EnvironmentVariable("PATH").value_or("/bin:/usr/bin"), ':');
  return std::ranges::any_of(
      folders, [&](const std::filesystem::path& folder) { return IsExecutable(folder / program); });
}

class RunCommand final : public Command {
 public:
  void Declare(CLI::App& app) override {
    AddInteger(app, "-n,--ranks", ranks_, 1, kMaxLaunchedRanks, "How many ranks to start")
        ->required();
    app.add_flag("--no-bind", no_bind_, "Do not bind each rank to its share of the cores");
    AddInteger(app, "--respawn", respawns_, 0, std::numeric_limits<int>::max(),
               "Keep the others when a rank fails, and start ranks again up to this often in all");
    // Not a positional option, in which CLI11 would take a word such as "[a,b]" for a list.
    app.prefix_command(CLI::PrefixCommandMode::PositionalOnly);
    app.usage("fusecomm run [OPTIONS] -- PROGRAM ARGS");
    app.callback([this, &app] { words_ = app.remaining(); });
  }

  Outcome Run() override {
    if (!words_.empty() && words_[0] == "--") words_.erase(words_.begin());
    if (words_.empty()) return Invalid("a program is required: run -n N -- PROGRAM ARGS");
    if (words_[0].starts_with('-')) return Invalid(words_[0], " is not an option (see --help)");
    if (!CanRun(words_[0]))
      return Invalid("cannot run '", words_[0], "': it was not found, or is not executable");
    std::vector<char*> arguments(words_.size() + 1);
    std::ranges::transform(words_, arguments.begin(),
                           [](std::string& word) { return word.data(); });
    FUSECOMM_ASSIGN_OR_RETURN(const ReservedPort store, ReserveLoopbackPort());
    return RunRanks(
        ranks_, !no_bind_, /*pass_bad_usage=*/false,
        [&] {
          return ExitStatusOf([&] {
            SetVariablesOfTorchrun(store.port);
            execvp(arguments[0], arguments.data());
            const int error = errno;
            return ErrnoError("run " + words_[0], error);
          });
        },
        respawns_ < 0 ? std::nullopt : std::optional(respawns_));
  }

 private:
  void SetVariablesOfTorchrun(int port) const {
    const std::string rank = EnvironmentVariable("FUSECOMM_RANK").value_or("");
    for (const char* name : {"RANK", "LOCAL_RANK", "ROLE_RANK"}) setenv(name, rank.c_str(), 1);
    for (const char* name : {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"})
      setenv(name, std::to_string(ranks_).c_str(), 1);
    setenv("GROUP_RANK", "0", 1);
    setenv("GROUP_WORLD_SIZE", "1", 1);
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    setenv("MASTER_PORT", std::to_string(port).c_str(), 1);
    unsetenv("TORCHELASTIC_USE_AGENT_STORE");  // Rank 0 serves the store.
    // Unbound ranks would each start a thread for every core.
    if (no_bind_ || std::cmp_greater(ranks_, cores_))
      setenv("OMP_NUM_THREADS", std::to_string(std::max<size_t>(cores_ / ranks_, 1)).c_str(), 0);
  }

  const size_t cores_ = AllowedCores().size();
  int ranks_ = 0;
  int respawns_ = -1;
  bool no_bind_ = false;
  std::vector<std::string> words_;
};

}  // namespace

std::unique_ptr<Command> MakeRunCommand() { return std::make_unique<RunCommand>(); }

}  // namespace fusecomm::tools
