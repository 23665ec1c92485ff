#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "fusion/plan/batch_arithmetic.h"
#include "tools/commands/command.h"

namespace fusecomm::tools {
namespace {

class BatchCommand final : public Command {
 public:
  void Declare(CLI::App& app) override {
    AddCount(app, "--dp", given_.dp, "Ranks that see different data, on all hosts together");
    AddCount(app, "--world-size", given_.world_size,
             "All ranks; with --tp and --pp, instead of --dp");
    AddCount(app, "--tp", given_.tp, "Tensor-parallel degree (default: 1)");
    AddCount(app, "--pp", given_.pp, "Pipeline stages (default: 1)");
    AddCount(app, "--global-batch", given_.global_batch, "Samples in an optimizer step");
    AddCount(app, "--global-batch-tokens", given_.global_batch_tokens,
             "Tokens in an optimizer step");
    AddCount(app, "--micro-batch", given_.micro_batch, "Samples in one rank's forward pass");
    AddCount(app, "--accumulation", given_.accumulation, "Micro-batches in an optimizer step");
    AddCount(app, "--seq-len", given_.sequence_length, "Tokens in a sample");
    AddCount(app, "--dataset-size", given_.dataset_samples, "Samples in the data set");
    AddCount(app, "--dataset-tokens", given_.dataset_tokens, "Tokens in the data set");
    AddCount(app, "--epochs", given_.epochs, "Passes over the data set (default: 1)");
    AddCount(app, "--token-budget", given_.token_budget, "Tokens to train on, instead of --epochs");
    DeclareJson(app, json_);
  }

  Outcome Run() override {
    FUSECOMM_ASSIGN_OR_RETURN(const BatchAnswer answer, SolveBatch(given_));
    if (!json_) {
      absl::PrintF("global batch %d = micro-batch %d x accumulation %d x dp %d\n\nWorking:\n  %s\n",
                   answer.global_batch, answer.micro_batch, answer.accumulation, answer.dp,
                   absl::StrJoin(answer.working, "\n  "));
      return 0;
    }
    Json report = {{"global_batch", answer.global_batch},
                   {"micro_batch", answer.micro_batch},
                   {"accumulation", answer.accumulation},
                   {"dp", answer.dp}};
    if (answer.global_batch_tokens > 0) report["global_batch_tokens"] = answer.global_batch_tokens;
    if (answer.steps_per_epoch > 0) {
      report.update({{"steps_per_epoch", answer.steps_per_epoch},
                     {"iterations_per_epoch", answer.iterations_per_epoch},
                     {"samples_left_per_epoch", answer.samples_left_per_epoch}});
    }
    if (answer.steps > 0)
      report.update({{"steps", answer.steps}, {"iterations", answer.iterations}});
    if (given_.token_budget > 0) report["tokens_left"] = answer.tokens_left;
    report["working"] = answer.working;
    PrintJson(report);
    return 0;
  }

 private:
  BatchQuestion given_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeBatchCommand() { return std::make_unique<BatchCommand>(); }

}  // namespace fusecomm::tools
