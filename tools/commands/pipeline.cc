#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "comm/bootstrap/launcher.h"
#include "comm/core/text.h"
#include "pipeline/checker.h"
#include "tools/commands/command.h"
#include "tools/commands/pipeline_page.h"
#include "tools/commands/pipeline_ranking.h"
#include "tools/launch/launch.h"
#include "tools/measure/pipeline_run.h"

namespace fusecomm::tools {
namespace {

using namespace pipeline;

struct Row {
  Program program;
  Summary predicted;
  std::optional<PipelineResult> measured;
};

const char* OnOrOff(bool on) { return on ? "on" : "off"; }

class PipelineCommand final : public Command {
 public:
  void Declare(CLI::App& app) override {
    constexpr int kMost = kMaxForwardSteps;
    AddInteger(app, "--stages", shape_.stages, 1, kMaxStages, "Ranks in the pipeline")->required();
    AddInteger(app, "--micro-batches", shape_.micro_batches, 1, kMost, "In a step")->required();
    AddInteger(app, "--chunks", chunks_, 1, kMost,
               "Parts of the model on each rank; over 1 interleaves (default: 1, or 2 for zb-v)");
    AddInteger(app, "--contiguous", shape_.contiguous, 1, kMost,
               "Micro-batches that a chunk takes in a row (default: the fewest that always work)");
    AddChoice(app, "--schedule", order_, kScheduleWords,
              "1F1B (default), all forward and then all backward, or a zero-bubble one");
    AddNumber(app, "--forward-ms", setting_.ms.forward,
              "One chunk's forward step on one micro-batch (default: 4)");
    AddNumber(app, "--backward-ms", setting_.ms.backward, "Its backward step (default: 8)");
    AddNumber(app, "--weight-ms", weight_ms_,
              "The part of that which gives the weights' gradient (default: half)");
    AddNumber(app, "--transfer-ms", setting_.ms.transfer,
              "One transfer; --run emulates it on top of the real link (default: 2)");
    app.add_option("--html", html_file_, "Also draw the timelines in this page")->type_name("FILE");
    app.add_flag("--run", run_,
                 "Also run it on real ranks, local ones or a launcher's, and verify the gradients");
    for (CLI::Option* choosing :
         {app.add_flag("--choose", choose_,
                       "Rank all schedules instead, and print the best one's flags"),
          AddNumber(app, "--max-activations", most_activations_,
                    "Choose among those that hold at most so many micro-batches of a whole stage"),
          AddInteger(app, "--max-chunks", most_chunks_, 1, 64,
                     "Choose among up to so many (default: 4)")}) {
      choosing->excludes("--schedule", "--contiguous", "--html", "--run");
    }
    AddBytes(app, "--message-size", setting_.message_bytes, "What --run transfers (default: 64K)");
    AddInteger(app, "--steps", setting_.steps, 1, kMost, "Steps that --run times (default: 3)");
    DeclareJson(app, json_);
  }

  Outcome Run() override {
    shape_.order = static_cast<Order>(order_);
    shape_.chunks = chunks_ > 0 ? chunks_ : shape_.order == Order::kZeroBubbleV ? 2 : 1;
    setting_.ms.weights = weight_ms_ < 0 ? setting_.ms.backward / 2 : weight_ms_;
    if (setting_.ms.weights > setting_.ms.backward)
      return Invalid("--weight-ms is a part of --backward-ms, and so cannot be more");
    if (choose_ || most_chunks_ > 0 || std::isfinite(most_activations_)) return Choose();
    if (run_ && (setting_.message_bytes < kKiB || setting_.message_bytes > 1024 * kMiB))
      return Invalid("--message-size must be from 1K to 1G");
    if (run_ && shape_.stages > kMaxLaunchedRanks)
      return Invalid("--run takes up to ", kMaxLaunchedRanks, " stages");
    if (!html_file_.empty()) {
      FUSECOMM_ASSIGN_OR_RETURN(const std::string page,
                                PipelinePage(shape_, /*batch=*/false, setting_.ms));
      if (!(std::ofstream(html_file_) << page << std::flush))
        return Invalid(ErrnoError("write " + html_file_).message());
    }
    for (const Mode mode :
         {Mode{false, false}, Mode{true, false}, Mode{false, true}, Mode{true, true}}) {
      FUSECOMM_ASSIGN_OR_RETURN(Program program, Program::Create(shape_, mode));
      FUSECOMM_RETURN_IF_ERROR(Check(program));
      rows_.push_back({std::move(program)});
    }
    if (!run_) return Report();

    FUSECOMM_ASSIGN_OR_RETURN(const std::optional<RankInfo> rank_info, RankInfoFromEnvironment());
    const JobFlags job{.ranks = rank_info ? 0 : shape_.stages, .sharp = 0};
    return job.Run([&] { return RunRank(job); });
  }

 private:
  Outcome Choose() const {
    const Costs& ms = setting_.ms;
    const int chunks = shape_.chunks;
    FUSECOMM_ASSIGN_OR_RETURN(const std::vector<Candidate> ranking,
                              RankSchedules({shape_.stages,
                                             shape_.micro_batches,
                                             {ms.forward * chunks, ms.backward * chunks,
                                              ms.transfer, ms.weights * chunks},
                                             most_chunks_ > 0 ? most_chunks_ : 4,
                                             most_activations_}));
    PrintRanking(ranking, json_);
    return 0;
  }

  Outcome RunRank(const JobFlags& job) {
    const BenchmarkGroup group = job.Join();
    link_ms_ = MeasureLinkMs(group, setting_.message_bytes);
    for (Row& row : rows_) {
      group.ShowProgress(absl::StrFormat("overlap %s, batch %s", OnOrOff(row.program.mode.overlap),
                                         OnOrOff(row.program.mode.batch)));
      FUSECOMM_ASSIGN_OR_RETURN(row.measured, RunPipeline(group, row.program, setting_));
      verified_ &= row.measured->verified;
    }
    group.ShowProgress("");
    return group.is_first() ? Report() : 0;
  }

  Outcome Report() {
    for (Row& row : rows_) {
      FUSECOMM_ASSIGN_OR_RETURN(
          row.predicted,
          Summarise(row.program, {setting_.ms.forward, setting_.ms.backward,
                                  setting_.ms.transfer + link_ms_, setting_.ms.weights}));
    }
    if (json_) {
      PrintJson(ToJson());
    } else {
      PrintTable();
    }
    return verified_ ? 0 : kExitFailure;
  }

  // The share of the steady phase's idle time that overlap removes, if it has any.
  std::optional<double> Hidden() const {
    const auto idle = [](const Row& row) {
      return row.measured ? row.measured->steady_idle_ms : row.predicted.steady_idle;
    };
    if (rows_[0].predicted.steady_idle <= 0) return std::nullopt;
    return 1 - idle(rows_[1]) / idle(rows_[0]);
  }

  Json ToJson() const {
    const Program& program = rows_[1].program;
    Json report = {{"schedule", kScheduleWords[order_]},
                   {"stages", shape_.stages},
                   {"micro_batches", shape_.micro_batches},
                   {"chunks", shape_.chunks},
                   {"contiguous", program.schedule.shape().contiguous},
                   {"bubble_fraction", rows_[1].predicted.bubble_fraction},
                   {"peak_activations", rows_[1].predicted.peak_activations},
                   {"steady_hidden", Hidden() ? Json(Hidden().value_or(0)) : Json()}};
    if (run_) report.update({{"verified", verified_}, {"link_ms", link_ms_}});
    for (const auto& [its_program, predicted, measured] : rows_) {
      Json& mode = report["modes"].emplace_back(Json{{"overlap", its_program.mode.overlap},
                                                     {"batch", its_program.mode.batch},
                                                     {"step_ms", predicted.step},
                                                     {"exposed_ms", predicted.exposed}});
      if (measured) mode["measured_step_ms"] = measured->step_ms;
    }
    for (const RankProgram& rank : program.ranks) {
      Json steps = Json::array();
      for (const Step& step : rank.steps)
        steps.push_back(
            Json::array({LetterOf(step.phase), step.micro_batch, program.schedule.ChunkOf(step)}));
      report["ranks"].push_back(
          {{"peak_activations", PeakActivations(rank.steps)}, {"steps", std::move(steps)}});
    }
    return report;
  }

  void PrintTable() const {
    const Summary& summary = rows_[1].predicted;
    absl::PrintF("%s\nforward %g ms, backward %g ms%s, a transfer %.4g ms\n",
                 rows_[1].program.schedule.Describe(), setting_.ms.forward, setting_.ms.backward,
                 rows_[1].program.schedule.splits_backward()
                     ? absl::StrFormat(" (the weights' %g)", setting_.ms.weights)
                     : "",
                 setting_.ms.transfer + link_ms_);
    absl::PrintF("bubble: %.1f%% of the ideal time; peak activations held: %d\n\n",
                 100 * summary.bubble_fraction, summary.peak_activations);
    absl::PrintF("overlap  batch    step ms  exposed transfer ms%s\n",
                 run_ ? "  measured ms  difference" : "");
    for (const auto& [program, predicted, measured] : rows_) {
      absl::PrintF("%-7s  %-5s  %9.1f  %19.1f%s\n", OnOrOff(program.mode.overlap),
                   OnOrOff(program.mode.batch), predicted.step, predicted.exposed,
                   measured ? absl::StrFormat("  %11.1f  %+9.1f%%", measured->step_ms,
                                              100 * (measured->step_ms / predicted.step - 1))
                            : "");
    }
    if (const std::optional<double> hidden = Hidden()) {
      absl::PrintF("\nIn the steady phase, overlap hides %.0f%% of the transfer time (%s).\n",
                   100 * *hidden, run_ ? "measured" : "simulated");
    }
    if (!html_file_.empty()) absl::PrintF("The timelines are in %s.\n", html_file_);
    if (!run_) return;
    absl::PrintF(
        "Compute is emulated by sleeping. A transfer of %s really takes %.3f ms, and %g ms are "
        "emulated.\n%s\n",
        FormatBytes(setting_.message_bytes), link_ms_, setting_.ms.transfer,
        verified_ ? "Verified: every gradient has the bits of one process's."
                  : "FAILED: gradients differ from one process's.");
  }

  Shape shape_;
  int order_ = 0;
  // These four are out of range until they are given.
  int chunks_ = 0;
  int most_chunks_ = 0;
  double weight_ms_ = -1;
  double most_activations_ = INFINITY;
  bool choose_ = false;
  PipelineSetting setting_{.ms = {4, 8, 2}, .message_bytes = 64 * kKiB, .steps = 3};
  std::string html_file_;
  bool run_ = false;
  bool json_ = false;

  std::vector<Row> rows_;
  double link_ms_ = 0;
  bool verified_ = true;
};

}  // namespace

std::unique_ptr<Command> MakePipelineCommand() { return std::make_unique<PipelineCommand>(); }

}  // namespace fusecomm::tools
