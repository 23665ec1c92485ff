#include <unistd.h>

#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "comm/os/machine.h"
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
    return RunRanks(ranks_, !no_bind_, /*pass_bad_usage=*/false, [&] {
      return ExitStatusOf([&] {
        execvp(arguments[0], arguments.data());
        const int error = errno;
        return ErrnoError("run " + words_[0], error);
      });
    });
  }

 private:
  int ranks_ = 0;
  bool no_bind_ = false;
  std::vector<std::string> words_;
};

}  // namespace

std::unique_ptr<Command> MakeRunCommand() { return std::make_unique<RunCommand>(); }

}  // namespace fusecomm::tools
