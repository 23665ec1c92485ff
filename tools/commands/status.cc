#include <iostream>
#include <limits>
#include <nlohmann/json.hpp>

#include "tools/commands/command.h"
#include "tools/status/screen.h"
#include "tools/status/survey.h"

namespace fusecomm::tools {
namespace {

Json ToJson(const JobReport& report) {
  Json ranks = Json::array();
  for (const RankReport& rank : report.ranks) {
    ranks.push_back({{"rank", rank.rank},
                     {"pid", rank.pid},
                     {"state", rank.state},
                     {"host", rank.host},
                     {"last_calls", rank.last_calls},
                     {"pending_calls", rank.pending_calls},
                     {"waited_seconds", rank.waited_seconds},
                     {"failure", rank.failure.empty() ? Json() : Json(rank.failure)}});
  }
  return {{"summary", report.summary}, {"waiting_for", report.waiting_for}, {"ranks", ranks}};
}

class StatusCommand final : public Command {
 public:
  void Declare(CLI::App& app) override {
    AddInteger(app, "PID", pid_, 1, std::numeric_limits<int>::max(),
               "Of a rank or its launcher (default: your only job on this host)");
    DeclareJson(app, json_);
  }

  Outcome Run() override {
    FUSECOMM_ASSIGN_OR_RETURN(const std::vector<CommView> comms,
                              SurveyJob(pid_ > 0 ? std::optional(pid_) : std::nullopt));
    const JobReport report = Analyse(comms);
    if (json_) {
      PrintJson(ToJson(report));
    } else {
      std::cout << Screen(report);
    }
    return 0;
  }

 private:
  int pid_ = 0;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeStatusCommand() { return std::make_unique<StatusCommand>(); }

}  // namespace fusecomm::tools
