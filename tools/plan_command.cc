#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "comm/core/text.h"
#include "tools/command.h"
#include "tools/ranks/launch.h"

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
    buckets.push_back({{"bytes", bucket.bytes()}, {"dtype", Name(bucket.dtype)}, {"tensors", std::move(names)}});
  }
  return {{"tensors", plan.tensors().size()},
          {"elements", ElementCount(plan)},
          {"bucket_size", plan.policy().bucket_bytes},
          {"buckets", std::move(buckets)}};
}

void PrintTable(const std::string& name, const Plan& plan) {
  absl::PrintF("%s: %s tensors, %s elements, in %s buckets of at most %s\n\n", name, WithCommas(plan.tensors().size()),
               WithCommas(ElementCount(plan)), WithCommas(plan.buckets().size()), FormatBytes(plan.policy().bucket_bytes));
  absl::PrintF("%6s  %10s  %-8s  %7s  %s\n", "bucket", "size", "dtype", "tensors", "from the first to the last");
  for (size_t i = 0; i < plan.buckets().size(); ++i) {
    const Bucket& bucket = plan.buckets()[i];
    std::string contents = plan.tensors()[bucket.tensors.front()].name;
    if (bucket.tensors.size() > 1) absl::StrAppend(&contents, " ... ", plan.tensors()[bucket.tensors.back()].name);
    if (bucket.bytes() > plan.policy().bucket_bytes) contents += " (over the bound, so alone)";
    absl::PrintF("%6d  %10s  %-8s  %7d  %s\n", i, FormatBytes(bucket.bytes()), Name(bucket.dtype), bucket.tensors.size(), contents);
  }
}

class PlanCommand final : public Command {
 public:
  void Declare(Flags& flags) override {
    model_.Declare(flags);
    flags.Bytes("--bucket-size", policy_.bucket_bytes, "The bound on a bucket (default: 32M)");
    flags.Bytes("--first-bucket-size", policy_.first_bucket_bytes, "A smaller bound on the first bucket");
    flags.Integer("--sharding", policy_.shards, 1, kMaxLaunchedRanks, "Pad each bucket to this many equal shards");
    DeclareJson(flags, json_);
  }

  Outcome Run() override {
    FUSECOMM_ASSIGN_OR_RETURN(std::vector<Tensor> tensors, model_.Read());
    const absl::StatusOr<Plan> plan = Plan::Create(std::move(tensors), policy_);
    if (!plan.ok()) return WithContext(model_.name(), plan.status());
    if (json_) {
      PrintJson(ToJson(*plan));
    } else {
      PrintTable(model_.name(), *plan);
    }
    return 0;
  }

 private:
  ModelFlags model_;
  PlanPolicy policy_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> MakePlanCommand() { return std::make_unique<PlanCommand>(); }

}  // namespace fusecomm::tools
