#include <unistd.h>

#include <filesystem>
#include <limits>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "comm/bootstrap/bootstrap.h"
#include "comm/bootstrap/rendezvous_address.h"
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
    AddInteger(app, "-n,--ranks,--nproc-per-node,--nproc_per_node", launch_.ranks, 1,
               kMaxLaunchedRanks, "How many ranks to start on this host")
        ->required();
    AddInteger(app, "--nnodes", launch_.hosts, 1, kMaxWorldSize,
               "How many hosts the job has; run this command on each (default: 1)");
    AddInteger(app, "--node-rank,--node_rank", host_, 0, kMaxWorldSize - 1,
               "Which of them this is, from 0");
    app.add_option("--master-addr,--master_addr", launch_.first_host,
                   "The name or address of host 0");
    AddInteger(app, "--master-port,--master_port", master_port_, 1, 65534,
               "A free port there, with another after it (default: 29500, or any for one host)");
    app.add_option("--rdzv-endpoint,--rdzv_endpoint", endpoint_, "Both of those, as HOST:PORT");
    app.add_option("--rdzv-id,--rdzv_id", job_id_,
                   "A name for the job; ranks with another are refused");
    app.add_flag("--no-bind", no_bind_, "Do not bind each rank to its share of the cores");
    AddInteger(app, "--respawn", respawns_, 0, std::numeric_limits<int>::max(),
               "Keep the others when a rank fails, and start ranks again up to this often in all");
    AddInteger(app, "--spares", launch_.spares, 0, kMaxLaunchedRanks,
               "Keep the others when a rank fails, and this many started processes to replace it");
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
    FUSECOMM_RETURN_IF_ERROR(PlaceHost());
    FUSECOMM_ASSIGN_OR_RETURN(const ReservedPort store, ReserveLoopbackPort());
    if (master_port_ == 0) master_port_ = store.port;
    launch_.bind = !no_bind_;
    if (respawns_ >= 0) launch_.respawns = respawns_;
    return RunRanks(launch_, /*pass_bad_usage=*/false, [&] {
      return ExitStatusOf([&] {
        SetVariablesOfTorchrun();
        execvp(arguments[0], arguments.data());
        const int error = errno;
        return ErrnoError("run " + words_[0], error);
      });
    });
  }

 private:
  absl::Status PlaceHost() {
    constexpr int kTorchrunsPort = 29500;
    if (!endpoint_.empty()) {
      const bool has_port = endpoint_.find(':') != std::string::npos && !endpoint_.ends_with(']');
      FUSECOMM_ASSIGN_OR_RETURN(
          const HostPort endpoint,
          ParseHostPort(has_port ? endpoint_ : absl::StrCat(endpoint_, ":", kTorchrunsPort)));
      launch_.first_host = endpoint.host;
      master_port_ = endpoint.port;
    }
    if (host_ >= launch_.hosts)
      return Invalid("--node-rank is ", host_, "; with --nnodes ", launch_.hosts,
                     " it must be from 0 to ", launch_.hosts - 1);
    if (launch_.hosts == 1) {
      launch_.first_host = "127.0.0.1";
      return absl::OkStatus();
    }
    if (host_ < 0) return Invalid("--nnodes needs --node-rank, a different one on each host");
    if (launch_.first_host.empty())
      return Invalid("--nnodes needs --master-addr, the address of host 0");
    if (master_port_ == 65535)
      return Invalid("the port must be below 65535, since the job takes the next too");
    if (launch_.hosts > kMaxWorldSize / launch_.ranks)
      return Invalid("the job would have more than ", kMaxWorldSize, " ranks");
    if (master_port_ == 0) master_port_ = kTorchrunsPort;
    launch_.host = host_;
    launch_.port = master_port_ + 1;  // PyTorch's store takes the first.
    return absl::OkStatus();
  }

  void SetVariablesOfTorchrun() const {
    for (const auto& [theirs, ours] : {std::pair("RANK", "FUSECOMM_RANK"),
                                       {"ROLE_RANK", "FUSECOMM_RANK"},
                                       {"LOCAL_RANK", "FUSECOMM_LOCAL_RANK"},
                                       {"WORLD_SIZE", "FUSECOMM_WORLD_SIZE"},
                                       {"ROLE_WORLD_SIZE", "FUSECOMM_WORLD_SIZE"},
                                       {"LOCAL_WORLD_SIZE", "FUSECOMM_LOCAL_SIZE"}}) {
      unsetenv(theirs);  // A spare has no rank yet.
      if (const std::optional<std::string> value = EnvironmentVariable(ours))
        setenv(theirs, value->c_str(), 1);
    }
    setenv("GROUP_RANK", std::to_string(launch_.host).c_str(), 1);
    setenv("GROUP_WORLD_SIZE", std::to_string(launch_.hosts).c_str(), 1);
    setenv("MASTER_ADDR", launch_.first_host.c_str(), 1);
    setenv("MASTER_PORT", std::to_string(master_port_).c_str(), 1);
    // By this, Lightning believes the variables above rather than Slurm's.
    setenv("TORCHELASTIC_RUN_ID", job_id_.empty() ? "none" : job_id_.c_str(),
           job_id_.empty() ? 0 : 1);
    unsetenv("TORCHELASTIC_USE_AGENT_STORE");  // Rank 0 serves the store.
    // Unbound ranks would each start a thread for every core.
    if (no_bind_ || std::cmp_greater(launch_.ranks, cores_))
      setenv("OMP_NUM_THREADS", std::to_string(std::max<size_t>(cores_ / launch_.ranks, 1)).c_str(),
             0);
  }

  const size_t cores_ = AllowedCores().size();
  LaunchOptions launch_;
  int host_ = -1;
  int master_port_ = 0;
  std::string endpoint_;
  std::string job_id_;
  int respawns_ = -1;
  bool no_bind_ = false;
  std::vector<std::string> words_;
};

}  // namespace

std::unique_ptr<Command> MakeRunCommand() { return std::make_unique<RunCommand>(); }

}  // namespace fusecomm::tools
