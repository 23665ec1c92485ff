#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "comm/core/text.h"
#include "fusion/sync_options.h"
#include "tools/commands/command.h"
#include "tools/commands/sharp_report.h"
#include "tools/input/values.h"
#include "tools/launch/launch.h"
#include "tools/measure/buffers.h"
#include "tools/measure/sync_run.h"

namespace fusecomm::tools {
namespace {

struct Variant {
  std::string key;  // In the JSON; the variants of a sweep share theirs.
  SyncSetting setting;
  SyncResult result;
};

class SyncCommand final : public Command {
 public:
  void Declare(CLI::App& app) override {
    model_.Declare(app);
    job_.Declare(app);
    AddParsed(app, "--bucket-size", "SIZE|auto",
              "The bound on a bucket, or auto to measure and choose (default: 32M)",
              [this](const std::string& text) {
                tune_ = absl::EqualsIgnoreCase(text, "auto");
                FUSECOMM_ASSIGN_OR_RETURN(policy_.bucket_bytes,
                                          tune_ ? kDefaultBucketBytes : ParseBytes(text));
                return absl::OkStatus();
              });
    AddBytes(app, "--first-bucket-size", policy_.first_bucket_bytes,
             "A smaller bound on the first bucket");
    AddInteger(app, "--sharding", policy_.shards, 1, kMaxLaunchedRanks,
               "Ranks that hold one replica between them");
    app.add_flag("--whole-tensors", policy_.whole_tensors, "Shards are whole tensors, not slices");
    app.add_flag("--bind", bound_, "The fused gradients stay in their own memory, and are packed");
    AddChoice(app, "--wire-dtype", wire_, {"float32", "bfloat16", "float16", "int8"},
              "How fused float32 gradients travel; int8 only between hosts");
    app.add_flag("--no-error-feedback", no_error_feedback_,
                 "With int8: drop what quantising loses, instead of adding it to the next step");
    AddNumber(app, "--backward-ms", backward_ms_,
              "Emulate a backward pass this long, and report the exposed time");
    app.add_flag("--sweep", sweep_, "Also compare bucket sizes from 256K to 256M, and auto");
    AddInteger(app, "--steps", steps_, 1, 1'000'000, "Timed steps (default: 5)");
    DeclareJson(app, json_);
  }

  Outcome Run() override {
    FUSECOMM_ASSIGN_OR_RETURN(Parameters parameters, model_.Read());
    tensors_ = std::move(parameters.tensors);
    const absl::StatusOr<Plan> plan = Plan::Create(tensors_, policy_);
    if (!plan.ok()) return WithContext(model_.name(), plan.status());
    for (const Tensor& tensor : tensors_) bytes_ += tensor.count * ElementBytes(tensor.dtype);
    if (job_.ranks > 0) {
      FUSECOMM_RETURN_IF_ERROR(Validate(SyncOptions{.plan = policy_}, *plan, job_.ranks));
      RequireMemory(job_.ranks);
    }
    return job_.Run([this] { return RunRank(); });
  }

 private:
  static constexpr std::array<fusecomm_dtype, 4> kWireDTypes = {FUSECOMM_FLOAT32, FUSECOMM_BFLOAT16,
                                                                FUSECOMM_FLOAT16, FUSECOMM_INT8};

  bool quantises() const { return kWireDTypes[wire_] == FUSECOMM_INT8; }
  bool sharded() const { return policy_.shards > 1; }

  void RequireMemory(int local_ranks) const {
    if (job_.memory == FUSECOMM_DEVICE) return;
    // With sharding there are also the parameters and the shard. Tuning holds two plans for a
    // moment.
    const size_t bytes = sharded() ? 2 * bytes_ + bytes_ / policy_.shards : bytes_;
    RequireHostMemory(bytes * (tune_ || sweep_ ? 2 : 1), local_ranks);
  }

  std::vector<Variant> Variants() const {
    SyncSetting unfused{.name = "unfused",
                        .options = {.struct_size = sizeof(fusecomm_sync_options),
                                    .bucket_bytes = 1,
                                    .memory = job_.memory,
                                    .sharding = sharded() ? policy_.shards : 0,
                                    .whole_tensors = policy_.whole_tensors ? 1 : 0},
                        .steps = steps_,
                        .backward_ms = backward_ms_};
    const auto fused = [&](std::string name, size_t bucket_bytes, bool tune) {
      SyncSetting setting = unfused;
      setting.name = std::move(name);
      setting.tune = tune;
      setting.options.bucket_bytes = bucket_bytes;
      setting.options.first_bucket_bytes = std::min(policy_.first_bucket_bytes, bucket_bytes);
      setting.options.bound = bound_ ? 1 : 0;
      setting.options.wire_dtype = kWireDTypes[wire_];
      setting.options.no_error_feedback = no_error_feedback_ ? 1 : 0;
      return setting;
    };
    std::vector<Variant> variants = {{"fused", fused("fused", policy_.bucket_bytes, tune_)},
                                     {"unfused", unfused}};
    if (!sharded() && job_.memory == FUSECOMM_HOST) {
      // Without fusion, each gradient is in memory of its own. The third row splits the gain in
      // two.
      variants[1].setting.options.bound = 1;
      variants.push_back({"unfused_in_bucket_memory", unfused});
      variants.back().setting.name = "unfused, bucket memory";
    }
    if (!sweep_) return variants;
    for (const size_t bytes :
         {256 * kKiB, kMiB, 4 * kMiB, 16 * kMiB, 32 * kMiB, 64 * kMiB, 256 * kMiB}) {
      variants.push_back({"sweep", fused("fused, " + FormatBytes(bytes), bytes, false)});
    }
    variants.push_back({"sweep", fused("fused, auto", kDefaultBucketBytes, true)});
    return variants;
  }

  Outcome RunRank() const {
    const BenchmarkGroup group = job_.Join();
    RequireMemory(group.info().local_size);
    std::vector<Variant> variants = Variants();
    size_t wrong = 0;
    for (Variant& variant : variants) {
      variant.result = RunSync(group, tensors_, variant.setting);
      wrong += variant.result.wrong;
    }
    group.ShowProgress("");
    if (!group.is_first()) return 0;
    if (json_) {
      PrintJson(ToJson(group, variants, wrong));
    } else {
      PrintTable(group, variants, wrong);
    }
    return wrong == 0 ? 0 : kExitFailure;
  }

  // As nccl-tests computes it for an all-reduce of all the gradients.
  double BusBandwidth(const BenchmarkGroup& group, const SyncResult& result) const {
    return static_cast<double>(bytes_) / result.step_ms.median / 1e6 * 2 * (group.size() - 1) /
           group.size();
  }

  Json ToJson(const BenchmarkGroup& group, const std::vector<Variant>& variants,
              size_t wrong) const {
    Json report = {{"model", model_.name()},
                   {"tensors", tensors_.size()},
                   {"bytes", bytes_},
                   {"ranks", group.size()},
                   {"hosts", group.info().hosts},
                   {"sharding", policy_.shards},
                   {"backend", group.backend()},
                   {"sharp", SharpJson(group.comm())},
                   {"verified", wrong == 0},
                   {"wrong", wrong},
                   {"wire_bytes", variants[0].result.wire_bytes},
                   {"relative_error", variants[0].result.relative_error}};
    for (const auto& [key, setting, result] : variants) {
      const Json row = {
          {"collectives", result.collectives},
          {"all_reduces", AllReduces(group, setting, result)},
          {"step_ms", result.step_ms.median},
          {"exposed_ms", result.exposed_ms.median},
          {"exposed_ms_min", result.exposed_ms.least},
          {"exposed_ms_max", result.exposed_ms.most},
          {"busbw_gbs", BusBandwidth(group, result)},
          {"bucket_size", setting.tune ? Json("auto") : Json(setting.options.bucket_bytes)},
          {"buckets", result.buckets},
          {"largest_bucket_bytes", result.largest_bucket_bytes},
          {"wire_bytes", result.wire_bytes},
          {"relative_error", result.relative_error}};
      if (key == "sweep") {
        report[key].push_back(row);
      } else {
        report[key] = row;
      }
    }
    return report;
  }

  // With sharding, each bucket also has an all-gather, and a reduce-scatter unless it is quantised.
  size_t AllReduces(const BenchmarkGroup& group, const SyncSetting& setting,
                    const SyncResult& result) const {
    const bool quantised = setting.options.wire_dtype == FUSECOMM_INT8 && group.info().hosts > 1;
    return result.collectives - (sharded() ? (quantised ? 1 : 2) * result.buckets : 0);
  }

  void PrintTable(const BenchmarkGroup& group, const std::vector<Variant>& variants,
                  size_t wrong) const {
    absl::PrintF("%s: %s tensors, %s of gradients a rank\n", model_.name(),
                 WithCommas(tensors_.size()), FormatBytes(bytes_));
    absl::PrintF("%d ranks%s on %d %s over %s; %s\n\n", group.size(),
                 sharded() ? absl::StrFormat(" (%d replicas x %d shards)",
                                             group.size() / policy_.shards, policy_.shards)
                           : "",
                 group.info().hosts, group.info().hosts == 1 ? "host" : "hosts", group.backend(),
                 tune_ ? "buckets sized automatically"
                       : "buckets of at most " + FormatBytes(policy_.bucket_bytes));
    const bool overlapped = backward_ms_ > 0;
    absl::PrintF("%-24s %11s%s %10s %10s  %s\n", "", "collectives", sharded() ? " all-reduces" : "",
                 "step ms", overlapped ? "exposed ms" : "busbw GB/s", "(least to most)");
    for (const auto& [key, setting, result] : variants) {
      absl::PrintF("%-24s %11d%s %10.2f %10.2f  (%.2f to %.2f ms)\n", setting.name,
                   result.collectives,
                   sharded() ? absl::StrFormat(" %11d", AllReduces(group, setting, result)) : "",
                   result.step_ms.median,
                   overlapped ? result.exposed_ms.median : BusBandwidth(group, result),
                   result.exposed_ms.least, result.exposed_ms.most);
    }
    const SyncResult& fused = variants[0].result;
    const SyncResult& unfused = variants[1].result;
    absl::PrintF("\nFused: %.0f%% fewer collectives, %.2fx as fast. Medians of %d steps%s.\n",
                 100 - 100 * static_cast<double>(fused.collectives) /
                           static_cast<double>(unfused.collectives),
                 unfused.step_ms.median / fused.step_ms.median, steps_,
                 overlapped ? "; the backward pass is emulated by sleeping" : "");
    if (group.info().hosts > 1 && job_.memory == FUSECOMM_HOST) {
      absl::PrintF("A host sends %s of gradients a step (unfused: %s); relative error %.2g.\n",
                   FormatBytes(fused.wire_bytes), FormatBytes(unfused.wire_bytes),
                   fused.relative_error);
    } else if (quantises()) {
      absl::PrintF("All ranks share one host, so nothing was quantised.\n");
    }
    absl::PrintF("%s", SharpLine(group.comm()));
    if (wrong == 0) {
      absl::PrintF(
          "Verified: every element of every step, on every rank, matches the reference.\n");
    } else {
      absl::PrintF("FAILED: %s elements differ from the reference.\n", WithCommas(wrong));
    }
  }

  ModelFlags model_;
  JobFlags job_;
  PlanPolicy policy_;
  bool tune_ = false;
  bool bound_ = false;
  int wire_ = 0;
  bool no_error_feedback_ = false;
  double backward_ms_ = 0;
  bool sweep_ = false;
  int steps_ = 5;
  bool json_ = false;
  std::vector<Tensor> tensors_;
  size_t bytes_ = 0;
};

}  // namespace

std::unique_ptr<Command> MakeSyncCommand() { return std::make_unique<SyncCommand>(); }

}  // namespace fusecomm::tools
