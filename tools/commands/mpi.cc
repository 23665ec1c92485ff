#include <unistd.h>

#include <filesystem>

#include "absl/strings/match.h"
#include "comm/os/machine.h"
#include "integrations/mpi/settings.h"
#include "tools/commands/command.h"

namespace fusecomm::tools {
namespace {

// At the end, so that a profiler or sanitizer that is there already still comes first.
void AppendToList(const char* variable, const std::string& item) {
  const std::optional<std::string> list = EnvironmentVariable(variable);
  setenv(variable, (list ? absl::StrCat(*list, ":", item) : item).c_str(), 1);
}

absl::Status Preload() {
  namespace fs = std::filesystem;
  const fs::path library = fs::read_symlink("/proc/self/exe").parent_path().parent_path() /
                           "lib/fusecomm/mpi/libfusecomm_mpi_preload.so";
  if (!fs::exists(library)) {
    return Error(absl::StatusCode::kNotFound, library.string(),
                 " is missing; this subcommand needs an installed fusecomm");
  }
  if (absl::StrContains(library.string(), ':'))
    return Invalid("the loader cannot preload from a path with a colon: ", library.string());
  // LD_PRELOAD is split at spaces too.
  const bool has_space = absl::StrContains(library.string(), ' ');
  if (has_space) AppendToList("LD_LIBRARY_PATH", library.parent_path());
  AppendToList("LD_PRELOAD", has_space ? library.filename() : library);
  return absl::OkStatus();
}

class MpiCommand final : public Command {
 public:
  void Declare(CLI::App& app) override {
    AddChoice(app, "--route", route_, {mpi::kRouteWords.begin(), mpi::kRouteWords.end()},
              "Who moves the data. auto: the faster one, unless that could change the bits of a "
              "sum from run to run (default); fastest: even then");
    AddChoice(app, "--compare", compare_, {mpi::kCompareWords.begin(), mpi::kCompareWords.end()},
              "When ranks compare a repeated call that the MPI runs. first: before any data moves "
              "(default); fastest: later, if first would slow it");
    app.add_flag("--host-buffers", host_buffers_,
                 "Promise that no collective gets GPU memory, although a GPU's driver is loaded");
    app.add_flag("--report", report_, "At the end, print how many calls went which way");
    // Not a positional option, in which CLI11 would take a word such as "[a,b]" for a list.
    app.prefix_command(CLI::PrefixCommandMode::PositionalOnly);
    app.usage("mpirun -n N fusecomm mpi [OPTIONS] -- PROGRAM ARGS");
    app.callback([this, &app] { words_ = app.remaining(); });
  }

  Outcome Run() override {
    if (!words_.empty() && words_[0] == "--") words_.erase(words_.begin());
    if (words_.empty()) return Invalid("a program is required: mpi -- PROGRAM ARGS");
    if (words_[0].starts_with('-')) return Invalid(words_[0], " is not an option (see --help)");
    FUSECOMM_RETURN_IF_ERROR(Preload());
    setenv(mpi::kRouteVariable, std::string(mpi::kRouteWords[route_]).c_str(), 1);
    setenv(mpi::kCompareVariable, std::string(mpi::kCompareWords[compare_]).c_str(), 1);
    if (host_buffers_) setenv(mpi::kHostBuffersVariable, "1", 1);
    if (report_) setenv(mpi::kReportVariable, "1", 1);

    std::vector<char*> arguments(words_.size() + 1);
    std::ranges::transform(words_, arguments.begin(),
                           [](std::string& word) { return word.data(); });
    execvp(arguments[0], arguments.data());
    // MPI launchers look in the working directory too, so their users leave out the "./".
    if (errno == ENOENT) execv(arguments[0], arguments.data());
    return Invalid("cannot run '", words_[0], "': ", std::generic_category().message(errno));
  }

 private:
  int route_ = 0;
  int compare_ = 0;
  bool host_buffers_ = false;
  bool report_ = false;
  std::vector<std::string> words_;
};

}  // namespace

std::unique_ptr<Command> MakeMpiCommand() { return std::make_unique<MpiCommand>(); }

}  // namespace fusecomm::tools
