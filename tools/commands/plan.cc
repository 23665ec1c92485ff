#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "comm/core/text.h"
#include "fusion/plan/prediction.h"
#include "tools/commands/command.h"
#include "tools/launch/launch.h"

namespace fusecomm::tools {
namespace {

size_t ElementCount(const Plan& plan) {
  size_t elements = 0;
  for (const Tensor& tensor : plan.tensors()) elements += tensor.count;
  return elements;
}

Json ToJson(const Plan& plan) {
  Json buckets = Json::array();
  for (const Bucket& bucket : plan.buckets()) {
    Json names = Json::array();
    for (const size_t tensor : bucket.tensors) names.push_back(plan.tensors()[tensor].name);
    buckets.push_back(
        {{"bytes", bucket.bytes()}, {"dtype", Name(bucket.dtype)}, {"tensors", std::move(names)}});
  }
  return {{"tensors", plan.tensors().size()},
          {"elements", ElementCount(plan)},
          {"bucket_size", plan.policy().bucket_bytes},
          {"buckets", std::move(buckets)}};
}

void PrintTable(const std::string& name, const Plan& plan) {
  absl::PrintF("%s: %s tensors, %s elements, in %s buckets of at most %s\n\n", name,
               WithCommas(plan.tensors().size()), WithCommas(ElementCount(plan)),
               WithCommas(plan.buckets().size()), FormatBytes(plan.policy().bucket_bytes));
  absl::PrintF("%6s  %10s  %-8s  %7s  %s\n", "bucket", "size", "dtype", "tensors",
               "from the first to the last");
  for (size_t i = 0; i < plan.buckets().size(); ++i) {
    const Bucket& bucket = plan.buckets()[i];
    std::string contents = plan.tensors()[bucket.tensors.front()].name;
    if (bucket.tensors.size() > 1)
      absl::StrAppend(&contents, " ... ", plan.tensors()[bucket.tensors.back()].name);
    if (bucket.bytes() > plan.policy().bucket_bytes) contents += " (over the bound, so alone)";
    absl::PrintF("%6d  %10s  %-8s  %7d  %s\n", i, FormatBytes(bucket.bytes()), Name(bucket.dtype),
                 bucket.tensors.size(), contents);
  }
}

constexpr const char* kWhatAFileCannotTell =
    "A checkpoint does not say which tensors are frozen or tied, which other floats are buffers, "
    "or in which order they are used, so the order is a guess from their names. For the exact "
    "plan, give a table of the model's named_parameters().";

Json ToJson(const std::vector<Parameters::LeftOut>& left_out) {
  Json listed = Json::array();
  for (const auto& [tensor, reason] : left_out)
    listed.push_back({{"name", tensor.name}, {"elements", tensor.count}, {"reason", reason}});
  return listed;
}

void PrintGuesses(const std::vector<Parameters::LeftOut>& left_out) {
  std::map<std::string_view, std::vector<const Tensor*>> by_reason;
  for (const auto& [tensor, reason] : left_out) by_reason[reason].push_back(&tensor);
  absl::PrintF("\n");
  for (const auto& [reason, tensors] : by_reason) {
    size_t elements = 0;
    for (const Tensor* tensor : tensors) elements += tensor->count;
    absl::PrintF("Left out: %s tensors with %s elements, such as %s. They are %s.\n",
                 WithCommas(tensors.size()), WithCommas(elements), tensors[0]->name, reason);
  }
  absl::PrintF("%s\n", kWhatAFileCannotTell);
}

class PlanCommand final : public Command {
 public:
  void Declare(CLI::App& app) override {
    model_.Declare(app);
    AddBytes(app, "--bucket-size", policy_.bucket_bytes, "The bound on a bucket (default: 32M)");
    AddBytes(app, "--first-bucket-size", policy_.first_bucket_bytes,
             "A smaller bound on the first bucket");
    AddInteger(app, "--sharding", policy_.shards, 1, kMaxLaunchedRanks,
               "Pad each bucket to this many equal shards");
    app.add_flag(
        "--predict", predict_,
        "Also model a step's exposed communication on a cluster, and suggest a bucket size");
    AddInteger(app, "--hosts", hosts_, 1, 1 << 20, "For --predict (default: 2)");
    AddNumber(app, "--latency-us", latency_us_, "For --predict: from host to host (default: 5)");
    AddNumber(app, "--bandwidth-gbs", bandwidth_gbs_,
              "For --predict: a host's, in gigabytes a second each way (default: 12.5, which is "
              "100 Gbit/s)");
    AddNumber(app, "--backward-ms", backward_ms_,
              "For --predict: the backward pass, which hides communication (default: 0)");
    DeclareJson(app, json_);
  }

  Outcome Run() override {
    FUSECOMM_ASSIGN_OR_RETURN(Parameters parameters, model_.Read());
    const absl::StatusOr<Plan> plan = Plan::Create(std::move(parameters.tensors), policy_);
    if (!plan.ok()) return WithContext(model_.name(), plan.status());
    Json prediction;
    if (predict_) {
      FUSECOMM_ASSIGN_OR_RETURN(prediction, PredictionFor(*plan));
    }
    if (!json_) {
      PrintTable(model_.name(), *plan);
      if (parameters.is_guessed) PrintGuesses(parameters.left_out);
      if (predict_) PrintPrediction(prediction);
      return 0;
    }
    Json report = ToJson(*plan);
    if (parameters.is_guessed) {
      report["left_out"] = ToJson(parameters.left_out);
      report["note"] = kWhatAFileCannotTell;
    }
    if (predict_) report["prediction"] = prediction;
    PrintJson(report);
    return 0;
  }

 private:
  absl::StatusOr<Json> PredictionFor(const Plan& plan) const {
    if (bandwidth_gbs_ == 0) return Invalid("--bandwidth-gbs must be over 0");
    const Cluster cluster{hosts_, latency_us_ / 1e6, bandwidth_gbs_ * 1e9};
    const double backward = backward_ms_ / 1e3;
    FUSECOMM_ASSIGN_OR_RETURN(const std::vector<Plan> candidates, CandidatePlans(plan));
    Json prediction = {{"note", "a model, not a measurement"},
                       {"hosts", hosts_},
                       {"latency_us", latency_us_},
                       {"bandwidth_gbs", bandwidth_gbs_},
                       {"backward_ms", backward_ms_}};
    for (size_t i = 0; i < kAlgorithmNames.size(); ++i) {
      const auto algorithm = static_cast<Algorithm>(i);
      const Prediction given = Predict(plan, algorithm, cluster, backward);
      const Plan& suggested = SuggestPlan(candidates, algorithm, cluster, backward);
      prediction[kAlgorithmNames[i]] = {
          {"communication_ms", given.communication * 1e3},
          {"exposed_ms", given.exposed * 1e3},
          {"suggested_bucket_size", suggested.policy().bucket_bytes},
          {"suggested_exposed_ms", Predict(suggested, algorithm, cluster, backward).exposed * 1e3}};
    }
    return prediction;
  }

  void PrintPrediction(const Json& prediction) const {
    absl::PrintF(
        "\nA model, not a measurement: %d hosts, %g us, %g GB/s, a backward pass of %g ms\n\n",
        hosts_, latency_us_, bandwidth_gbs_, backward_ms_);
    absl::PrintF("%-9s  %16s  %10s  %21s  %15s\n", "algorithm", "communication ms", "exposed ms",
                 "suggested bucket size", "exposed ms then");
    for (const std::string_view name : kAlgorithmNames) {
      const Json& row = prediction[name];
      absl::PrintF("%-9s  %16.2f  %10.2f  %21s  %15.2f\n", name,
                   row["communication_ms"].get<double>(), row["exposed_ms"].get<double>(),
                   FormatBytes(row["suggested_bucket_size"]),
                   row["suggested_exposed_ms"].get<double>());
    }
  }

  ModelFlags model_;
  PlanPolicy policy_;
  bool predict_ = false;
  int hosts_ = 2;
  double latency_us_ = 5;
  double bandwidth_gbs_ = 12.5;
  double backward_ms_ = 0;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> MakePlanCommand() { return std::make_unique<PlanCommand>(); }

}  // namespace fusecomm::tools
